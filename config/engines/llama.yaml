extends: _openai.yaml
description: llama.cpp's llama-server
model_log: /var/log/portal/llama.log
about: {route: /props, fields: [build_info, total_slots]}
log:
  ready: ["model loaded"]
  error: ["error loading model", "failed to load model"]
  fatal: ["INFO exited: llama", "exiting due to model loading error"]
metrics:
  switch: start llama-server with --metrics
  waiting: ["llamacpp:requests_deferred"]
  running: ["llamacpp:requests_processing"]
  # The token counters move only when a request ends; this one moves with each step.
  progress: ["llamacpp:n_decode_total"]
routes:
  # A busy llama-server notices a closed connection only when it writes to it. Its streams end
  # with `timings`, which `include_usage` would move into the usage event.
  /v1/completions:
    workload: {first_of: [n_predict, max_tokens]}
    tokens: {usage_of_one: true, stream_usage: false}
    stops_on_disconnect: streaming
  /v1/chat/completions:
    workload: {first_of: [n_predict, max_completion_tokens, max_tokens]}
    tokens: {usage_of_one: true, stream_usage: false}
    stops_on_disconnect: streaming
  /v1/responses: {stops_on_disconnect: streaming}
  /v1/messages: {stops_on_disconnect: streaming}
  /tokenize: {repeatable: true, workload: 1, parallel: true}
  /detokenize: {repeatable: true, workload: 1, parallel: true}
  /v1/embeddings: &never_streams {stops_on_disconnect: never}
  /v1/rerank: *never_streams
  /v1/audio/transcriptions: *never_streams
launch:
  image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9014
  cpu_image: ghcr.io/ggml-org/llama.cpp:server-b9282
  model_variable: LLAMA_MODEL
  default_model: bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0
  arguments_variable: LLAMA_ARGS
  # llama-server finds its libraries only in the current folder, which an on-start command does not
  # set.
  command: env --chdir=/app sh {images}/serve-llama.sh ./llama-server {model} {arguments}
    --host {host} --port {port}
  environment:
    LLAMA_CACHE: "{workspace}/llama.cpp"
  compose:
    user: 10001:10001
    environment: {HOME: /workspace, LEAVE_HALF_THE_CORES: "yes"}
