"""Workers that host a `worker.py` which the test writes."""

import textwrap

from tests.support.waiting import HOST

OPENING = """\
import asyncio, os, subprocess, sys
from aiohttp import web
from vastai import BenchmarkConfig, HandlerConfig, LogActionConfig, Worker, WorkerConfig
from vastai.serverless.server.lib.data_types import ApiPayload, EndpointHandler, JsonDataException

SAMPLE = BenchmarkConfig(dataset=[{"prompt": "sample"}], runs=1)

def worker_of(*handlers, **options):
    engine = dict(
        model_server_url=os.environ["MODEL_SERVER_URL"],
        model_server_port=int(os.environ["ENGINE_PORT"]),
        model_log_file=os.environ["MODEL_LOG"],
        model_healthcheck_url="/health",
        log_action_config=LogActionConfig(on_load=["startup complete"]),
    )
    handlers = handlers or [HandlerConfig("/plain", benchmark_config=SAMPLE)]
    return Worker(WorkerConfig(handlers=list(handlers), **engine | options))
"""


def write_file(worker, code):
    (worker.directory / "worker.py").write_text(OPENING + textwrap.dedent(code))


def hosting(worker, code):
    """The worker, not started yet, set to host a file that ends with `code`."""
    write_file(worker, code)
    worker.env |= {
        "BACKEND": None,
        "WORKER_FILE": "worker.py",
        "MODEL_SERVER_URL": f"http://{HOST}",
        "ENGINE_PORT": worker.engine.port,
    }
    return worker.with_bare_score()  # a hosted file is always in the `requested` mode


async def ask(worker, route, headers=None, ticket=None, **payload):
    """The status, and the reply as JSON or else as text."""
    envelope = {"auth_data": ticket or worker.ticket(), "payload": payload}
    async with worker.http.post(worker.url + route, json=envelope, headers=headers) as reply:
        is_json = reply.content_type == "application/json"
        return reply.status, await (reply.json() if is_json else reply.text())
