import itertools
import shutil
from pathlib import Path

import pytest

from workergate.bus.events import Kind, Opened
from workergate.jobs.folder import JobFolder
from workergate.jobs.records import Delivery, Job, JobResult, StoredReply, Target

FORMAT_1 = Path(__file__).parents[2] / "samples/format-1/jobs.v1"


def a_job(name="1-a"):
    return Job(id=name, token="t", route="/r", entry=Opened(1, Kind.JOB, 7, 10, 1))


class Crash(BaseException):
    pass


def test_a_crash_at_any_step_leaves_a_job_that_never_goes_back(tmp_path, monkeypatch):
    def life(folder):
        folder.add(a_job(), (b"request",), Delivery(webhook=Target("http://receiver")))
        yield "queued"
        folder.mark_running("1-a")
        yield "running"
        folder.result_path("1-a").write_bytes(b"result")
        folder.end(a_job(), JobResult("succeeded", 2, None, StoredReply(200, [], 6)))
        yield "succeeded"

    def crashing(real, steps_left):
        def step(*arguments, **options):
            if next(steps_left) <= 0:
                raise Crash
            return real(*arguments, **options)

        return step

    states, seen = [None, "queued", "running", "succeeded"], set()
    for steps in range(12):
        folder, promised = JobFolder(tmp_path / str(steps)), [None]
        with monkeypatch.context() as patched:
            steps_left = itertools.count(steps, -1)
            for name in ("replace", "unlink"):
                patched.setattr(Path, name, crashing(getattr(Path, name), steps_left))
            try:
                promised.extend(life(folder))
            except Crash:
                seen.add(promised[-1])

        found = next(iter(list(folder.load())), None)
        state = found and found.job.state
        assert states.index(state) - states.index(promised[-1]) in (0, 1)
        assert folder.handed_over() == ({"1-a"} if state == "succeeded" else set())
        assert state or not list(folder.path.glob("*.*"))
    assert seen == {None, "queued", "running"}


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b'{"id": 3}\n'])
def test_a_damaged_job_is_set_aside_and_spares_the_others(tmp_path, damage):
    folder = JobFolder(tmp_path)
    folder.add(a_job("1-b"), (b"request",), None)
    (folder.path / "1-a.queued").write_bytes(damage)

    for _ in range(2):
        assert [found.job.id for found in folder.load()] == ["1-b"]
    assert (folder.path / "1-a.unreadable").read_bytes() == damage


def test_the_jobs_of_format_1_open_whole(tmp_path):
    folder = JobFolder(tmp_path)
    shutil.copytree(FORMAT_1, folder.path)

    ended, running, queued = sorted(folder.load(), key=lambda found: found.job.entry.id)

    assert (running.job.state, queued.job.state) == ("running", "queued")
    assert (queued.job.entry.workload, len(queued.job.key)) == (10, 32)
    assert b'"prompt": "queued"' in folder.request_of(queued.job.id)
    assert folder.delivery_of(queued.job.id).webhook.secret.startswith("whsec_")
    reply = ended.job.end.reply
    assert (ended.job.state, reply.header("content-type")[:16]) == ("succeeded", "application/json")
    assert len(folder.result_path(ended.job.id).read_bytes()) == reply.size
    assert folder.pending_names() == {ended.job.id}
    pending = folder.read_pending(ended.job.id)
    assert (pending.upload.state, pending.webhook.error) == ("delivered", "status 503")
