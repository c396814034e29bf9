# Made by `make format` from each profile's `launch`.
# The engine's container for each BACKEND. Each listens on port 18000.
services:
  ace:
    image: ${ENGINE_IMAGE:-vastai/comfy:v0.35.0-cuda-13.2-py312}
    deploy:
      resources:
        reservations:
          devices:
          - &id001
            driver: nvidia
            count: all
            capabilities: [gpu]
    shm_size: 16gb
    command: python3 /opt/workergate/compose/relay.py 18000 18288 env SERVERLESS=true SUPERVISOR_SKIP_PYWORKER=true sh /opt/workergate/images/serve-comfyui.sh
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {COMFYUI_API_BASE: '${COMFYUI_API_BASE:-http://127.0.0.1:18188}', OUTPUT_BASE64_MAX_BYTES: '${OUTPUT_BASE64_MAX_BYTES:-100000000}', API_CACHE_TTL: '${API_CACHE_TTL:-4000}'}
  comfyui:
    image: ${ENGINE_IMAGE:-ghcr.io/ai-dock/comfyui:pytorch-2.1.2-py3.10-cuda-12.1.0-runtime-22.04}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: python3 /opt/workergate/compose/relay.py 18000 38188 env SERVERLESS=false init.sh
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /, HTTP/1]
    environment: {CF_QUICK_TUNNELS: '${CF_QUICK_TUNNELS:-false}'}
  comfyui-json:
    image: ${ENGINE_IMAGE:-vastai/comfy:v0.35.0-cuda-13.2-py312}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: python3 /opt/workergate/compose/relay.py 18000 18288 env SERVERLESS=true SUPERVISOR_SKIP_PYWORKER=true sh /opt/workergate/images/serve-comfyui.sh
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {COMFYUI_API_BASE: '${COMFYUI_API_BASE:-http://127.0.0.1:18188}', OUTPUT_BASE64_MAX_BYTES: '${OUTPUT_BASE64_MAX_BYTES:-100000000}', API_CACHE_TTL: '${API_CACHE_TTL:-4000}'}
  hello_world:
    image: ${ENGINE_IMAGE:-${SERVICES_IMAGE:-workergate-services}}
    pull_policy: never
    command: python -u /opt/workergate/source/config/engines/hello_world/engine.py --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /healthcheck, 200 OK]
    environment: {}
  llama:
    image: ${ENGINE_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-b9282}
    command: env --chdir=/app sh /opt/workergate/images/serve-llama.sh ./llama-server "${LLAMA_MODEL:-${MODEL_NAME:-bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0}}" ${LLAMA_ARGS:-} --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    user: 10001:10001
    environment: {LLAMA_CACHE: /workspace/llama.cpp, HOME: /workspace, LEAVE_HALF_THE_CORES: 'yes'}
  llama-gpu:
    image: ${ENGINE_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda-b9014}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
  'null': {image: '${SERVICES_IMAGE:-workergate-services}', pull_policy: never, scale: 0}
  ollama:
    image: ${ENGINE_IMAGE:-ollama/ollama:0.24.0}
    command: env OLLAMA_HOST=0.0.0.0:18000 sh /opt/workergate/images/serve-ollama.sh "${OLLAMA_MODEL:-${MODEL_NAME:-}}" ${OLLAMA_ARGS:-}
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /, 200 OK]
    user: 10001:10001
    environment: {OLLAMA_MODELS: '${OLLAMA_MODELS:-/workspace/.ollama/models}', OLLAMA_KEEP_ALIVE: '${OLLAMA_KEEP_ALIVE:--1}', HOME: /workspace, OLLAMA_HOST: '0.0.0.0:18000'}
  ollama-gpu:
    image: ${ENGINE_IMAGE:-ollama/ollama:0.24.0}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
  sglang:
    image: ${ENGINE_IMAGE:-lmsysorg/sglang:v0.5.10.post1}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: sh /opt/workergate/images/use-all-gpus.sh --tensor-parallel-size python3 /opt/workergate/images/serve-sglang.py --model-path "${SGLANG_MODEL:-${MODEL_NAME:-}}" --enable-metrics ${SGLANG_ARGS:-} --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {HF_HOME: /workspace/.hf_home, SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: '${SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION:-0}'}
  tgi:
    image: ${ENGINE_IMAGE:-ghcr.io/huggingface/text-generation-inference:3.3.7}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: env MODEL_ID="${MODEL_ID:-${MODEL_NAME:-}}" HOSTNAME=0.0.0.0 PORT=18000 JSON_OUTPUT=true sh /opt/workergate/images/serve-tgi.sh ${TGI_ARGS:-}
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {HF_HOME: /workspace/.hf_home}
  trtllm:
    image: ${ENGINE_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc17}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: sh /opt/workergate/images/use-all-gpus.sh --tp_size /opt/nvidia/nvidia_entrypoint.sh trtllm-serve "${MODEL_NAME:-}" --extra_llm_api_options /opt/workergate/images/trtllm-options.yaml ${TRTLLM_ARGS:-} --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    ulimits: {memlock: -1, stack: 67108864}
    environment: {HF_HOME: /workspace/.hf_home}
  vllm: &id002
    image: ${ENGINE_IMAGE:-vllm/vllm-openai:v0.26.0}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: sh /opt/workergate/images/use-all-gpus.sh --tensor-parallel-size vllm serve "${VLLM_MODEL:-${MODEL_NAME:-}}" ${VLLM_ARGS:-} --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {HF_HOME: /workspace/.hf_home, VLLM_CACHE_ROOT: /workspace/.vllm_cache, VLLM_API_KEY: '${ENGINE_API_KEY:-}'}
  openai: *id002
  wan:
    image: ${ENGINE_IMAGE:-vastai/comfy:v0.35.0-cuda-13.2-py312}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    shm_size: 16gb
    command: python3 /opt/workergate/compose/relay.py 18000 18288 env SERVERLESS=true SUPERVISOR_SKIP_PYWORKER=true sh /opt/workergate/images/serve-comfyui.sh
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /health, 200 OK]
    environment: {COMFYUI_API_BASE: '${COMFYUI_API_BASE:-http://127.0.0.1:18188}', OUTPUT_BASE64_MAX_BYTES: '${OUTPUT_BASE64_MAX_BYTES:-100000000}', API_CACHE_TTL: '${API_CACHE_TTL:-4000}'}
  custom:
    image: ${ENGINE_IMAGE:-${SERVICES_IMAGE:-workergate-services}}
    pull_policy: never
    command: workergate launch --compose "${ENGINE_PROFILE:-}"
    working_dir: /app
    shm_size: 16gb
    environment: {HOME: /workspace, STATE_DIR: /workspace/workergate}
    volumes: ['../local:/app/local:ro']
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /, HTTP/1]
  custom-gpu:
    image: ${ENGINE_IMAGE:-${SERVICES_IMAGE:-workergate-services}}
    deploy:
      resources:
        reservations:
          devices:
          - *id001
    pull_policy: never
    command: workergate launch --compose "${ENGINE_PROFILE:-}"
    working_dir: /app
    shm_size: 16gb
    environment: {HOME: /workspace, STATE_DIR: /workspace/workergate}
    volumes: ['../local:/app/local:ro']
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, '18000', /, HTTP/1]
