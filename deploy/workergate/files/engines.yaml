# Made by `make format` from each profile's `launch`.
ace:
  image: vastai/comfy:v0.35.0-cuda-13.2-py312
  launches: true
comfyui:
  image: ghcr.io/ai-dock/comfyui:pytorch-2.1.2-py3.10-cuda-12.1.0-runtime-22.04
  launches: true
comfyui-json:
  image: vastai/comfy:v0.35.0-cuda-13.2-py312
  launches: true
hello_world:
  launches: true
llama:
  image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9014
  cpuImage: ghcr.io/ggml-org/llama.cpp:server-b9282
  user: 10001
  needsModel: true
  launches: true
'null':
  image: python:3.12-slim-bookworm
ollama:
  image: ollama/ollama:0.24.0
  cpuImage: ollama/ollama:0.24.0
  user: 10001
  needsModel: true
  launches: true
sglang:
  image: lmsysorg/sglang:v0.5.10.post1
  needsModel: true
  launches: true
tgi:
  image: ghcr.io/huggingface/text-generation-inference:3.3.7
  needsModel: true
  launches: true
trtllm:
  image: nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc17
  needsModel: true
  launches: true
vllm:
  image: vllm/vllm-openai:v0.26.0
  needsModel: true
  launches: true
openai:
  image: vllm/vllm-openai:v0.26.0
  needsModel: true
  launches: true
wan:
  image: vastai/comfy:v0.35.0-cuda-13.2-py312
  launches: true
