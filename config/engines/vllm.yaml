extends: _openai.yaml
description: vLLM
model_log: /var/log/portal/vllm.log
log:
  ready: ["Application startup complete."]
  # It survives many tracebacks, but none that reaches its own command: the last two.
  fatal:
    ["INFO exited: vllm", "RuntimeError: Engine", EngineDeadError,
     'bin/vllm", line ', in _run_module_as_main]
metrics:
  switch: start vLLM without --disable-log-stats
  waiting: ["vllm:num_requests_waiting"]
  running: ["vllm:num_requests_running"]
  kv_usage: ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
  progress: ["vllm:generation_tokens_total", "vllm:prompt_tokens_total"]
routes:
  /v1/completions:
    workload: {default: 16}
