# The engine container for each BACKEND. Each listens on port 18000 and downloads into /workspace.
# Compose splits a command into words as a shell would, but no shell runs it.

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

x-large: &large
  <<: *gpu
  shm_size: 16gb # tensor parallelism exchanges through shared memory

# With bash alone, because not every image has curl.
x-health: &health
  healthcheck:
    test: [CMD, bash, /opt/workergate/images/healthcheck.sh, "18000", /health, "200 OK"]

services:
  llama:
    <<: *health
    image: ${ENGINE_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-b9282}
    user: 10001:10001
    command: sh /opt/workergate/compose/llama.sh /app/llama-server --host 0.0.0.0 --port 18000
      ${LLAMA_ARGS:-}
    environment:
      HOME: /workspace
      LLAMA_CACHE: /workspace/llama.cpp
  llama-gpu:
    <<: *gpu
    image: ${ENGINE_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda-b9014}

  ollama:
    image: ${ENGINE_IMAGE:-ollama/ollama:0.24.0}
    user: 10001:10001
    command: sh /opt/workergate/images/serve-ollama.sh "${OLLAMA_MODEL:-${MODEL_NAME:-}}"
      ${OLLAMA_ARGS:-}
    environment:
      HOME: /workspace
      OLLAMA_HOST: 0.0.0.0:18000
      OLLAMA_KEEP_ALIVE: ${OLLAMA_KEEP_ALIVE:--1}
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, "18000", /, "200 OK"]
  ollama-gpu: *gpu

  vllm: &vllm
    <<: [*large, *health]
    image: ${ENGINE_IMAGE:-vllm/vllm-openai:v0.26.0}
    command: vllm serve "${VLLM_MODEL:-${MODEL_NAME:-}}" ${VLLM_ARGS:-} --host 0.0.0.0 --port 18000
    environment:
      HF_HOME: /workspace/.hf_home
      VLLM_CACHE_ROOT: /workspace/.vllm_cache
      VLLM_API_KEY: ${ENGINE_API_KEY:-}
  openai: *vllm

  sglang:
    <<: *large
    image: ${ENGINE_IMAGE:-lmsysorg/sglang:v0.5.10.post1}
    command: python3 -m sglang.launch_server --model-path "${SGLANG_MODEL:-${MODEL_NAME:-}}"
      --enable-metrics ${SGLANG_ARGS:-} --host 0.0.0.0 --port 18000
    environment:
      HF_HOME: /workspace/.hf_home
      SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: ${SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION:-0}
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, "18000", /metrics, HTTP/1]

  trtllm:
    <<: [*large, *health]
    image: ${ENGINE_IMAGE:-nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc17}
    command: /opt/nvidia/nvidia_entrypoint.sh trtllm-serve "${MODEL_NAME:-}"
      --extra_llm_api_options /opt/workergate/images/trtllm-options.yaml ${TRTLLM_ARGS:-}
      --host 0.0.0.0 --port 18000
    environment:
      HF_HOME: /workspace/.hf_home
    ulimits: {memlock: -1, stack: 67108864}

  tgi:
    <<: [*large, *health]
    image: ${ENGINE_IMAGE:-ghcr.io/huggingface/text-generation-inference:3.3.7}
    command: env HOSTNAME=0.0.0.0 sh /opt/workergate/images/serve-tgi.sh ${TGI_ARGS:-}
    environment:
      MODEL_ID: ${MODEL_ID:-${MODEL_NAME:-}}
      PORT: "18000"
      JSON_OUTPUT: "true"
      HF_HOME: /workspace/.hf_home

  comfyui-json: &comfyui
    <<: [*large, *health]
    image: ${ENGINE_IMAGE:-vastai/comfy:v0.35.0-cuda-13.2-py312}
    command: python3 /opt/workergate/compose/relay.py 18000 18288
      python3 /opt/workergate/compose/relay.py 18001 18188 /opt/instance-tools/bin/entrypoint.sh
    environment:
      SERVERLESS: "true"
      SUPERVISOR_SKIP_PYWORKER: "true"
      COMFYUI_API_BASE: http://127.0.0.1:18188
  wan: *comfyui
  ace: *comfyui

  comfyui: # no working image is known, so set ENGINE_IMAGE; docs/images.md says why
    <<: *large
    image: ${ENGINE_IMAGE:-ghcr.io/ai-dock/comfyui:pytorch-2.1.2-py3.10-cuda-12.1.0-runtime-22.04}
    command: python3 /opt/workergate/compose/relay.py 18000 38188 init.sh
    environment:
      SERVERLESS: "false"
      CF_QUICK_TUNNELS: "false"
    healthcheck:
      test: [CMD, bash, /opt/workergate/images/healthcheck.sh, "18000", /, HTTP/1]

  hello_world:
    image: ${ENGINE_IMAGE:-${SERVICES_IMAGE:-workergate-services}}
    pull_policy: never
    command: python /opt/workergate/source/config/engines/hello_world/engine.py
      --host 0.0.0.0 --port 18000
    healthcheck:
      test: [CMD, healthcheck, "18000", /healthcheck, "200 OK"]

  "null":
    image: ${SERVICES_IMAGE:-workergate-services}
    pull_policy: never
    scale: 0
