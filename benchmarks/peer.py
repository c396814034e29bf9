"""Vast's own worker, from the `vastai` package, in front of MODEL_SERVER_URL."""

import os

from vastai import BenchmarkConfig, HandlerConfig, LogActionConfig, Worker, WorkerConfig

origin, _, port = os.environ["MODEL_SERVER_URL"].rpartition(":")
completions = HandlerConfig(
    route="/v1/completions",
    allow_parallel_requests=True,
    max_queue_time=600,
    workload_calculator=lambda payload: payload["max_tokens"],
    benchmark_config=BenchmarkConfig(dataset=[{"max_tokens": 1}]),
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
