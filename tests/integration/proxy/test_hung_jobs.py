"""No client leaves a job, so the worker itself ends one that a failed engine keeps."""

import asyncio

import aiohttp
import pytest

from tests.support.jobs import submit, until_job
from tests.support.waiting import until
from workergate.vast.extensions import JOB_RUN_PREFIX
from workergate_proxy.jobs import handoff


async def test_a_failed_engine_keeps_neither_the_workers_job_nor_the_fleets(
    worker, engine, monkeypatch
):
    monkeypatch.setattr(handoff, "_FAILED_ENGINE_TIMEOUT_S", 0.5)
    own = await submit(worker, hold="for ever")
    envelope = {"auth_data": worker.ticket(), "payload": {"prompt": "a", "hold": "for ever"}}
    headers = {"X-Request-Id": f"{JOB_RUN_PREFIX}a"}
    fleets = asyncio.ensure_future(
        worker.http.post(f"{worker.url}/v1/completions", json=envelope, headers=headers)
    )
    await until(lambda: len(engine.calls) == 2)

    engine.healthy = False
    worker.log("RuntimeError: Engine process failed")

    assert "the engine failed" in (await until_job(worker, own, "failed"))["error"]
    with pytest.raises(aiohttp.ClientError):
        await asyncio.wait_for(fleets, 10)
