extends: _openai.yaml
description: vLLM
aliases: [openai]
model_log: /var/log/portal/vllm.log
about: {route: /version, fields: [version]}
log:
  ready: ["Application startup complete."]
  # vLLM survives many tracebacks. The last two markers match those that reach its main function.
  fatal:
    ["INFO exited: vllm", "RuntimeError: Engine", EngineDeadError,
     'bin/vllm", line ', in _run_module_as_main]
metrics:
  switch: start vLLM without --disable-log-stats
  waiting: ["vllm:num_requests_waiting"]
  running: ["vllm:num_requests_running"]
  kv_usage: ["vllm:kv_cache_usage_perc"]
  progress: ["vllm:generation_tokens_total", "vllm:prompt_tokens_total"]
  prompt_tokens: ["vllm:prompt_tokens_total"]
  cached_tokens: ["vllm:prompt_tokens_cached_total", "vllm:prefix_cache_hits_total"]
  answer_tokens: ["vllm:generation_tokens_total"]
routes:
  /v1/completions:
    workload: {default: 16}
  /tokenize: {repeatable: true, workload: 1, parallel: true}
  /detokenize: {repeatable: true, workload: 1, parallel: true}
  /score: &pairs
    repeatable: true
    unwrap: always
    workload: workergate.engines.openai:pairs_workload
  /rerank: *pairs
  /v2/rerank: *pairs
  /generative_scoring: *pairs
  /pooling: &reading
    repeatable: true
    unwrap: object
    workload: workergate.engines.openai:embeddings_workload
    tokens: {prompt: [input, messages, texts, inputs], answers: false}
  /classify: *reading
  /v2/embed: *reading
launch:
  # This image is built for CUDA 13, which needs NVIDIA's driver 580 or newer.
  image: vllm/vllm-openai:v0.26.0
  model_variable: VLLM_MODEL
  arguments_variable: VLLM_ARGS
  arguments_file: /etc/vllm-args.conf
  command: sh {images}/use-all-gpus.sh --tensor-parallel-size
    vllm serve {model} {arguments} --host {host} --port {port}
  environment:
    HF_HOME: "{workspace}/.hf_home"
    VLLM_CACHE_ROOT: "{workspace}/.vllm_cache"
    VLLM_API_KEY: "{key}"
