extends: _openai.yaml
description: Ollama
engine_url: http://127.0.0.1:11434
model_log: /var/log/portal/ollama.log
about: {route: /api/version, fields: [version]}
requires: [MODEL_NAME]
needs_model: true
# Ollama has no metrics, so a long answer that is not streamed shows no progress.
stall_seconds: 1800
health:
  route: /
  # Ollama is healthy even without a model. A launcher script prints the ready line, and a plain
  # `ollama serve` is asked for its models.
  needs_ready_line: true
  ready_check: {route: /api/tags, hook: workergate.engines.ollama:has_model}
log:
  ready: ["Model pull complete: "]
  error: ["Failed to pull model: ", "Timeout waiting for Ollama server to start"]
  fatal: ["Ollama server process exited unexpectedly"]
  info: ["Pulling model: "]
routes:
  # Ollama ignores `n`, `best_of` and `max_completion_tokens`.
  /v1/completions:
    tokens: {copies: []}
  /v1/chat/completions:
    workload: {first_of: [max_tokens]}
    tokens: {copies: []}
  /v1/images/edits:
    parse: null  # Ollama takes JSON here, not a form.
  /api/generate: &native
    repeatable: true
    unwrap: object
    workload: {first_of: [options.num_predict], default: 500}
    tokens: {prompt: [prompt, messages, system, tools, images]}
  /api/chat: *native
  /api/embed:
    repeatable: true
    unwrap: object
    workload: workergate.engines.openai:embeddings_workload
    tokens: {prompt: [input], answers: false}
launch:
  image: ollama/ollama:0.24.0
  cpu_image: ollama/ollama:0.24.0
  model_variable: OLLAMA_MODEL
  arguments_variable: OLLAMA_ARGS
  command: env OLLAMA_HOST={host}:{port} sh {images}/serve-ollama.sh {model} {arguments}
  environment:
    OLLAMA_MODELS: "{workspace}/ollama/models"
    OLLAMA_KEEP_ALIVE: -1  # Otherwise Ollama unloads the model after five idle minutes.
  compose:
    user: 10001:10001
    environment:
      HOME: /workspace
      OLLAMA_MODELS: ${OLLAMA_MODELS:-/workspace/.ollama/models}
      OLLAMA_HOST: 0.0.0.0:18000  # `docker compose exec engine ollama` needs this.
