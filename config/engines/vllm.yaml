extends: _openai.yaml
description: vLLM
model_log: /var/log/portal/vllm.log
log:
  ready: ["Application startup complete."]
  error: ["Traceback (most recent call last):"]
  fatal: ["INFO exited: vllm", "RuntimeError: Engine", "EngineDeadError"]
metrics:
  switch: start vLLM without --disable-log-stats
  waiting: ["vllm:num_requests_waiting"]
  running: ["vllm:num_requests_running"]
  kv_usage: ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
  progress: ["vllm:generation_tokens_total", "vllm:prompt_tokens_total"]
