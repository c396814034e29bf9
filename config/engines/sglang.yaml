extends: _openai.yaml
description: SGLang
model_log: /var/log/portal/sglang.log
about: {route: /get_server_info, fields: [version, tp_size, dp_size]}
health: {pause_seconds: 600}  # SGLang stops answering for minutes while it compiles a kernel.
on_close_routes: [/v1/completions, /v1/chat/completions, /close_session]
log:
  ready: ["The server is fired up and ready to roll!"]
  fatal:
    ["INFO exited: sglang", Scheduler hit an exception, Received sigquit from a child process,
     'bin/sglang", line ', in _run_module_as_main]
metrics:
  switch: start SGLang with --enable-metrics
  waiting: ["sglang:num_queue_reqs", sglang_num_queue_reqs]
  running: ["sglang:num_running_reqs", sglang_num_running_reqs]
  kv_usage: ["sglang:token_usage", sglang_token_usage]
  # SGLang's other token counters change only when a request ends. Some versions lack the realtime
  # counter, and have only the throughput gauge.
  progress:
    ["sglang:realtime_tokens_total", sglang_realtime_tokens_total,
     "sglang:gen_throughput", sglang_gen_throughput]
  prompt_tokens: ["sglang:prompt_tokens_total", sglang_prompt_tokens_total]
  cached_tokens: ["sglang:cached_tokens_total", sglang_cached_tokens_total]
  answer_tokens: ["sglang:generation_tokens_total", sglang_generation_tokens_total]
routes:
  /v1/completions:
    workload: {default: 16}
  /tokenize: {repeatable: true, workload: 1, parallel: true}
  /detokenize: {repeatable: true, workload: 1, parallel: true}
launch:
  image: lmsysorg/sglang:v0.5.10.post1
  model_variable: SGLANG_MODEL
  arguments_variable: SGLANG_ARGS
  variables: ["SGL_*"]
  arguments_file: /etc/sglang-args.conf
  command: sh {images}/use-all-gpus.sh --tensor-parallel-size
    python3 {images}/serve-sglang.py --model-path {model} --enable-metrics {arguments}
    --host {host} --port {port}
  environment:
    HF_HOME: "{workspace}/.hf_home"
    SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0  # Otherwise each probe waits behind the requests.
