description: Hugging Face's Text Generation Inference
engine_url: http://127.0.0.1:5001
model_log: /workspace/infer.log
about: {route: /info, fields: [version, max_concurrent_requests]}
max_concurrency: 128  # This is TGI's own --max-concurrent-requests, beyond which it refuses.
max_queue_time: 600
stall_seconds: 600
health: {route: /health}
models_route: /v1/models
on_close_routes: [/generate, /v1/completions, /v1/chat/completions]
log:
  ready: ['"message":"Connected","target":"text_generation_router']
  fatal:  # The launcher prints one of these as it exits.
    ["Error: WebserverFailed", "Error: DownloadError", "Error: ShardCannotStart",
     "Error: ShardFailed", "Error: ArgumentValidation", "Error: NotEnoughCUDADevices",
     "Error: WebserverCannotStart"]
  info: ['"message":"Download']
metrics:
  waiting: [tgi_queue_size]
  running: [tgi_batch_current_size]
  progress: [tgi_batch_inference_count]
  answer_tokens: [tgi_request_generated_tokens_sum]
benchmark_route: /generate_stream  # Only a stream shows the time to the first token.
routes:
  /generate: &generate
    repeatable: true
    workload: {first_of: [parameters.max_new_tokens], default: 1024}
    tokens: {prompt: [inputs], copies: [parameters.best_of]}
    benchmark:
      payload: workergate.engines.tgi:generate_sample
      delivered: workergate.engines.tgi:tokens_delivered
      concurrency: 50
      runs: 8
  /generate_stream: *generate
  /v1/completions:
    repeatable: true
    workload: {first_of: [max_tokens], default: 500}
    tokens: {prompt: [prompt]}
  /v1/chat/completions:
    repeatable: true
    workload: {first_of: [max_completion_tokens, max_tokens], default: 500}
    tokens: {prompt: [messages, tools], stream_usage: true}
  /tokenize: {repeatable: true, workload: 1, parallel: true}
launch:
  image: ghcr.io/huggingface/text-generation-inference:3.3.7
  model_variable: MODEL_ID
  arguments_variable: TGI_ARGS
  # TGI's launcher also takes each option from a variable, and these share no prefix.
  variables: [REVISION, SHARDED, NUM_SHARD, QUANTIZE, SPECULATE, DTYPE, KV_CACHE_DTYPE, "MAX_*_TOKENS",
    MAX_BATCH_SIZE, MAX_CONCURRENT_REQUESTS, MAX_INPUT_LENGTH, WAITING_SERVED_RATIO, CUDA_GRAPHS,
    CUDA_MEMORY_FRACTION, DISABLE_CUSTOM_KERNELS, ROPE_SCALING, ROPE_FACTOR, LORA_ADAPTERS, ATTENTION,
    PREFIX_CACHING, PREFILL_CHUNKING, USE_FLASH_ATTENTION, VALIDATION_WORKERS]
  # These options are variables, because the launcher refuses a flag that is given twice.
  command: env MODEL_ID={model} HOSTNAME={host} PORT={port} JSON_OUTPUT=true
    sh {images}/serve-tgi.sh {arguments}
  compose:
    environment: {HF_HOME: /workspace/.hf_home}
