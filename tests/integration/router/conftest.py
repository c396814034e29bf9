import contextlib
import itertools

import pytest

from tests.support.router import API_KEY, Router, StandInWorker, until_ready


@pytest.fixture
async def router(state_dir, http):
    async with Router(state_dir, http, GATEWAY_RETRY_SECONDS=60, MAX_BODY_MB=2) as running:
        yield running


@pytest.fixture
async def join(request):
    """`await join(*script)` starts a StandInWorker, and reports it as ready to `router`."""
    async with contextlib.AsyncExitStack() as stack:
        ids = itertools.count(1)

        async def start(*script, to=None, **status):
            to = to or request.getfixturevalue("router")
            worker = await stack.enter_async_context(StandInWorker(*script))
            await to.report(worker.url, id=next(ids), **status)
            return worker

        yield start


@pytest.fixture
async def start_router(state_dir, http):
    """`await start_router(**settings)`, for a test that needs others than those of `router`."""
    async with contextlib.AsyncExitStack() as stack:
        yield lambda **env: stack.enter_async_context(Router(state_dir, http, **env))


@pytest.fixture
def start_bundle(make_worker, http):
    """A real worker with its router."""

    async def start(**env):
        worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None, ROUTER_API_KEY=API_KEY, **env)
        worker.spawn()
        await until_ready(http, worker.router_url, workers=1)
        return worker

    return start
