extends: _openai.yaml
description: SGLang
model_log: /var/log/portal/sglang.log
log:
  ready: ["The server is fired up and ready to roll!"]
  error: ["Traceback (most recent call last):"]
  fatal: ["INFO exited: sglang", "Scheduler hit an exception"]
metrics:
  switch: start SGLang with --enable-metrics
  waiting: ["sglang:num_queue_reqs", sglang_num_queue_reqs]
  running: ["sglang:num_running_reqs", sglang_num_running_reqs]
  kv_usage: ["sglang:token_usage", sglang_token_usage]
  # Its other token counters move only when a request ends. Old versions have just the gauge.
  progress:
    ["sglang:realtime_tokens_total", sglang_realtime_tokens_total,
     "sglang:gen_throughput", sglang_gen_throughput]
