import contextlib

import pytest

from tests.support.real_engines import LOADING_S
from tests.support.router import Router, until_ready, write_teams
from tests.support.waiting import until


@pytest.fixture
async def fleet(state_dir, http, make_worker):
    """`await fleet(*engines)` gives a router, with a worker that has measured each engine."""
    write_teams(state_dir)
    async with contextlib.AsyncExitStack() as stack:
        router = await stack.enter_async_context(Router(state_dir, http))

        async def start(*engines, **env):
            for count, engine in enumerate(engines, 1):
                stack.callback(engine.kill)
                settings = {"REPORT_ADDR": router.url, "CONTAINER_ID": count, "MODEL_NAME": None}
                worker = make_worker(engine, **settings | env)
                engine.start(worker.model_log)
                worker.spawn()
                await until(lambda w=worker: "the control plane knows" in w.output(), LOADING_S)
                await until_ready(http, router.url, workers=count)
            return router, (await router.call("/v1/models"))[1]["data"][0]["id"]

        yield start
