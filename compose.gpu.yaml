# Puts llama.cpp or Ollama on the GPU. The other engines reserve it by themselves.
services:
  engine:
    extends: {file: compose/engines.yaml, service: "${BACKEND:-llama}-gpu"}
  bencher:
    environment:
      WORKERGATE_ENGINE_IMAGE: ${ENGINE_IMAGE:-launch.image}
