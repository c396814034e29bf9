# The per-engine images: what each is built on, and how it starts its engine.
# The keys are those of `EngineImage` in cli/workergate_cli/images.py.
#
# In `command` and `environment`, {port} is the profile's, {workspace} is where downloads are kept,
# {images} and {config} are the shipped folders, and {python} is workergate's own. The user's
# {arguments} come before the address, so that the engine listens on loopback whatever they say.

vllm:
  base: vllm/vllm-openai:v0.26.0
  aliases: [openai]
  model_variable: VLLM_MODEL
  arguments_variable: VLLM_ARGS
  arguments_file: /etc/vllm-args.conf
  parallel_flag: --tensor-parallel-size
  command: [vllm, serve, "{model}", "{arguments}", --host, 127.0.0.1, --port, "{port}"]
  environment:
    HF_HOME: "{workspace}/.hf_home"
    VLLM_CACHE_ROOT: "{workspace}/.vllm_cache"

sglang:
  base: lmsysorg/sglang:v0.5.10.post1
  model_variable: SGLANG_MODEL
  arguments_variable: SGLANG_ARGS
  arguments_file: /etc/sglang-args.conf
  parallel_flag: --tensor-parallel-size
  command:
    [python3, -m, sglang.launch_server, --model-path, "{model}", --enable-metrics, "{arguments}",
     --host, 127.0.0.1, --port, "{port}"]
  environment:
    SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: "0" # or each probe waits behind the requests
    HF_HOME: "{workspace}/.hf_home"

llama:
  base: ghcr.io/ggml-org/llama.cpp:server-cuda-b9014
  model_variable: LLAMA_MODEL
  model_flags: {name: -hf, path: -m}
  arguments_variable: LLAMA_ARGS
  # It finds its libraries only in the current folder, which an on-start command does not set.
  command:
    [env, --chdir=/app, ./llama-server, "{model}", --metrics, "{arguments}",
     --host, 127.0.0.1, --port, "{port}"]
  environment:
    LLAMA_CACHE: "{workspace}/llama.cpp"

trtllm:
  # A release candidate, because 1.2 has no gauges for waiting and running requests.
  base: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc17
  model_variable: MODEL_NAME
  arguments_variable: TRTLLM_ARGS
  parallel_flag: --tp_size
  command:
    [/opt/nvidia/nvidia_entrypoint.sh, trtllm-serve, "{model}",
     --extra_llm_api_options, "{images}/trtllm-options.yaml", "{arguments}",
     --host, 127.0.0.1, --port, "{port}"]
  environment:
    HF_HOME: "{workspace}/.hf_home"

ollama:
  base: ollama/ollama:0.24.0
  model_variable: OLLAMA_MODEL
  arguments_variable: OLLAMA_ARGS
  command:
    [env, "OLLAMA_HOST=127.0.0.1:{port}", sh, "{images}/serve-ollama.sh", "{model}", "{arguments}"]
  environment:
    OLLAMA_MODELS: "{workspace}/ollama/models"
    OLLAMA_KEEP_ALIVE: "-1" # or it unloads the model after five idle minutes

tgi:
  base: ghcr.io/huggingface/text-generation-inference:3.3.7
  model_variable: MODEL_ID
  arguments_variable: TGI_ARGS
  # As variables, because the launcher refuses a flag that is given twice.
  command:
    [env, "MODEL_ID={model}", HOSTNAME=127.0.0.1, "PORT={port}", JSON_OUTPUT=true,
     sh, "{images}/serve-tgi.sh", "{arguments}"]

# ComfyUI's makers publish no image. Vast's holds ComfyUI and the API wrapper, and its entrypoint
# fetches the models of PROVISIONING_SCRIPT, so that entrypoint is run as the engine.
comfyui-json: &comfyui
  base: vastai/comfy:v0.35.0-cuda-13.2-py312
  command:
    [env, SERVERLESS=true, SUPERVISOR_SKIP_PYWORKER=true, /opt/instance-tools/bin/entrypoint.sh]
  environment:
    COMFYUI_API_BASE: http://127.0.0.1:18188
wan: *comfyui
ace: *comfyui

comfyui:
  # The `v2` tags no longer have the /runsync API, and SERVERLESS=true would switch it off.
  base: ghcr.io/ai-dock/comfyui:pytorch-2.1.2-py3.10-cuda-12.1.0-runtime-22.04
  warning: >-
    No working base is known for comfyui. The default one predates SD3 and Flux, and updates itself
    to a ComfyUI that its PyTorch cannot run. Give --base, or use comfyui-json.
  command: [env, SERVERLESS=false, init.sh]
  environment:
    CF_QUICK_TUNNELS: "false"

"null":
  base: python:3.12-slim-bookworm

hello_world:
  base: python:3.12-slim-bookworm
  command:
    ["{python}", -u, "{config}/engines/hello_world/engine.py", --host, 127.0.0.1, --port, "{port}"]
