import contextlib
import itertools

import pytest

from tests.support.router import Router, StandInWorker


@pytest.fixture
async def router(state_dir, http):
    async with Router(state_dir, http, GATEWAY_RETRY_SECONDS=60, MAX_BODY_MB=2) as running:
        yield running


@pytest.fixture
async def join(router):
    """`await join(*script)` starts a StandInWorker, and reports it to the router as ready."""
    async with contextlib.AsyncExitStack() as stack:
        ids = itertools.count(1)

        async def start(*script, to=router, **status):
            worker = await stack.enter_async_context(StandInWorker(*script))
            await to.hear(worker.url, id=next(ids), **status)
            return worker

        yield start
