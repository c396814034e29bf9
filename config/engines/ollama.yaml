extends: _openai.yaml
description: Ollama
engine_url: http://127.0.0.1:11434
model_log: /var/log/portal/ollama.log
requires: [MODEL_NAME]
needs_model: true
stall_seconds: 1800  # it has no metrics, so a long answer that is not streamed shows no progress
health:
  route: /
  # It is healthy without a model. A launcher prints the line; a plain `ollama serve` is asked.
  needs_ready_line: true
  ready_check: {route: /api/tags, hook: workergate.engines.ollama:has_model}
log:
  ready: ["Model pull complete: "]
  error: ["Failed to pull model: ", "Timeout waiting for Ollama server to start"]
  fatal: ["Ollama server process exited unexpectedly"]
  info: ["Pulling model: "]
routes:
  /v1/chat/completions:
    workload: {first_of: [max_tokens]}  # it ignores max_completion_tokens
  /v1/images/edits:
    parse: null  # it takes JSON, not a form
  /api/generate: &native
    unwrap: object
    workload: {first_of: [options.num_predict], default: 500}
  /api/chat: *native
  /api/embed:
    unwrap: object
    workload: workergate.engines.openai:embeddings_workload
