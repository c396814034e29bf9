"""The jobs, results and deliveries that release ad80151 stored open and run."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.jobs import SERIAL, Receiver, post, submit, until_job
from tests.support.waiting import until

SAMPLE = Path(__file__).parents[2] / "samples/format-1/jobs.v1"
SAMPLES_RECEIVER = "http://127.0.0.1:11920"


def copy_sample(worker, receiver):
    """Return the claims of the sample's jobs, by their state."""
    folder = shutil.copytree(SAMPLE, worker.directory / "jobs.v1")
    for file in (*folder.glob("*.to"), *folder.glob("owed/*")):
        file.write_text(file.read_text().replace(SAMPLES_RECEIVER, receiver.url))
    notice = {"webhook": {"url": receiver.url}, "notice": '{"id": "session", "state": "closed"}'}
    (folder / "owed/a-session.json").write_text(json.dumps(notice))
    files = {state: next(folder.glob(f"*.{state}")) for state in ("ended", "running", "queued")}
    records = {state: json.loads(f.read_text().partition("\n")[0]) for state, f in files.items()}
    return {state: {"id": job["id"], "token": job["token"]} for state, job in records.items()}


@pytest.mark.core
async def test_its_jobs_run_its_results_are_kept_and_its_deliveries_are_made(
    make_worker, engine, control_plane
):
    worker = make_worker(**SERIAL, JOB_KEEP_SECONDS=10**9)
    async with Receiver() as receiver:
        claims = copy_sample(worker, receiver)
        (worker.directory / "jobs.v1/1-damaged.queued").write_bytes(b"\xff\x00")
        await worker.start()

        await until_job(worker, claims["queued"], "succeeded")
        await until(lambda: len(receiver.hooks()) == 3)

    assert {hook["id"]: hook["state"] for hook in receiver.hooks()} == {
        claims["ended"]["id"]: "succeeded",
        claims["queued"]["id"]: "succeeded",
        "session": "closed",
    }
    assert [each.method for each in receiver.tries] == ["POST"] * 3  # the upload had been made
    assert "restarted" in (await until_job(worker, claims["running"], "failed"))["error"]
    result = json.loads(next(SAMPLE.glob("*.result")).read_bytes())
    assert await post(worker, "result", claims["ended"]) == (200, result)
    await until(lambda: [each["request_idx"] for each in control_plane.deletions] == [3])

    await worker.restart_proxy()
    assert await submit(worker, {"key": "order-17"}, prompt="queued") == claims["queued"]
    assert engine.prompts() == ["queued"]
    assert not (worker.directory / "jobs.v1").exists()
    assert (worker.directory / "jobs.v1-unreadable/1-damaged.queued").read_bytes() == b"\xff\x00"
