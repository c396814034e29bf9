"""A worker.py in front of MODEL_SERVER_URL. Run directly, it is Vast's own worker."""

import os

from vastai import BenchmarkConfig, HandlerConfig, LogActionConfig, Worker, WorkerConfig

# The sample, the runs and the concurrency are those of Vast's own worker for vLLM.
SAMPLE = {"prompt": "word " * 250, "max_tokens": 500}
CALLBACKS = {
    "request_parser": lambda payload: payload.get("input", payload),
    "workload_calculator": lambda payload: payload["max_tokens"],
}
wanted = os.environ.get("CALLBACKS", "workload_calculator").split()
origin, _, port = os.environ["MODEL_SERVER_URL"].rpartition(":")
completions = HandlerConfig(
    route="/v1/completions",
    allow_parallel_requests=True,
    max_queue_time=600,
    benchmark_config=BenchmarkConfig(dataset=[SAMPLE], runs=3, concurrency=10),
    **{name: CALLBACKS[name] for name in wanted},
)
Worker(
    WorkerConfig(
        model_server_url=origin,
        model_server_port=int(port),
        model_log_file=os.environ["MODEL_LOG"],
        model_healthcheck_url="/health",
        handlers=[completions],
        log_action_config=LogActionConfig(on_load=["startup complete"]),
    )
).run(host="127.0.0.1")
