description: An example engine, which answers with the prompt's own words
engine_url: http://127.0.0.1:5001
model_log: /var/log/portal/hello_world.log
health: {route: /healthcheck, relay: true}
log:
  ready: [infer server has started]
  error: ["Exception: corrupted model file"]
routes:
  /generate:
    parse: hello_world_hooks:parse
    workload: hello_world_hooks:count_tokens
    response: hello_world_hooks:add_token_count
    benchmark:
      payload: hello_world_hooks:sample
  /generate_stream:
    parse: hello_world_hooks:parse
    workload: hello_world_hooks:count_tokens
launch:
  image: python:3.12-slim-bookworm
  command: "{python} -u {config}/engines/hello_world/engine.py --host {host} --port {port}"
