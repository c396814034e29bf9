# What the OpenAI-compatible engines share.
engine_url: http://127.0.0.1:18000
max_queue_time: 600
stall_seconds: 300
health: {route: /health}
benchmark_route: /v1/completions
routes:
  /v1/completions:
    unwrap: always
    workload: {first_of: [max_tokens], default: 500}
  /v1/chat/completions:
    unwrap: always
    workload: {first_of: [max_completion_tokens, max_tokens], default: 500}
