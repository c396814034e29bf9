extends: _openai.yaml
description: TensorRT-LLM's trtllm-serve
engine_url: http://127.0.0.1:8000
model_log: /var/log/portal/trtllm.log
about: {route: /version, fields: [version]}
needs_model: true
stall_seconds: 1800  # After an idle spell, the gauges do not change until a request ends.
log:
  ready: ["Application startup complete."]
  fatal: ["INFO exited: trtllm", 'bin/trtllm-serve", line ']
metrics:
  # The route /metrics is of no use: it is a JSON list that each read empties.
  route: /prometheus/metrics
  switch: set return_perf_metrics and enable_iter_perf_stats in --extra_llm_api_options
  waiting: [trtllm_num_requests_waiting]
  running: [trtllm_num_requests_running]
  kv_usage: [trtllm_kv_cache_utilization]
  # The counter moves only when a request ends; the gauge changes with each step.
  progress: [trtllm_generation_tokens_total, trtllm_iteration_latency_seconds]
launch:
  # This is a release candidate, because 1.2 has no gauges for waiting and running requests.
  image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc17
  model_variable: MODEL_NAME
  arguments_variable: TRTLLM_ARGS
  command: sh {images}/use-all-gpus.sh --tp_size
    /opt/nvidia/nvidia_entrypoint.sh trtllm-serve {model}
    --extra_llm_api_options {images}/trtllm-options.yaml {arguments} --host {host} --port {port}
  environment:
    HF_HOME: "{workspace}/.hf_home"
  compose:
    ulimits: {memlock: -1, stack: 67108864}
