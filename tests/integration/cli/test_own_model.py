"""A profile that launches its own engine: `init`, `launch` and `up`."""

import contextlib
import json
import os
import signal
import socket

import pytest

from tests.support.hosting import ask
from tests.support.waiting import HOST, free_port, is_listening, until


@pytest.fixture
async def worker(make_worker):
    """Not started yet, in a folder where `init` has run."""
    worker = make_worker(
        score=None,
        BACKEND=None,
        MODEL_LOG=None,
        MODEL_SERVER_URL=f"http://{HOST}:{free_port()}",
        ENGINE_PROFILE="my model/my model.yaml",
        BENCHMARK_SECONDS=2,
    )
    done = await worker.command("init", "my model")
    assert "ENGINE_PROFILE='my model/my model.yaml' workergate up" in done.stdout
    return worker


def server_of(worker):
    (server,) = (process for process in worker.processes() if "server.py" in process.cmdline())
    return server


def edit_profile(worker, old, new):
    profile = worker.directory / worker.env["ENGINE_PROFILE"]
    assert old in profile.read_text()
    profile.write_text(profile.read_text().replace(old, new))


async def test_the_two_files_are_served_and_restarted(worker, control_plane):
    worker.spawn()
    await until(control_plane.is_ready, 60)
    assert await ask(worker, "/predict", text="abc") == (200, {"text": "cba"})

    server_of(worker).kill()

    assert "the engine exited with status 137" in await until(control_plane.error)
    await until(control_plane.is_ready, 60)
    assert await ask(worker, "/predict", text="again") == (200, {"text": "niaga"})
    assert (await ask(worker, "/predict", text=5))[0] == 422
    assert "FAIL" not in (await worker.command("doctor")).stdout


async def test_the_score_follows_the_servers_code_but_not_its_line_ends(worker, control_plane):
    server, details = (worker.directory / n for n in ("my model/server.py", ".has_benchmark.json"))

    async def score_with(code):
        server.write_bytes(code.encode())
        worker.env["MODEL_SERVER_URL"] = f"http://{HOST}:{free_port()}"
        control_plane.statuses.clear()
        worker.spawn()
        await until(control_plane.is_ready, 60)
        worker.process.terminate()
        await until(lambda: worker.process.poll() is not None, 60)
        return json.loads(details.read_text())["score"]

    code = server.read_text()
    slow = code.replace("    return {", "    __import__('time').sleep(0.5)\n    return {")

    assert await score_with(code) == await score_with(code.replace("\n", "\r\n")) > 200
    assert await score_with(slow) < 200


async def test_code_that_is_edited_while_the_server_loads_is_measured_once_it_runs(
    worker, control_plane
):
    server, loading = worker.directory / "my model/server.py", worker.directory / "loading"
    code = server.read_text()
    slow = code.replace("    return {", "    __import__('time').sleep(0.5)\n    return {")
    os.mkfifo(loading)
    server.write_text(f"open({str(loading)!r}).read()\n{code}")

    async def score():
        await until(control_plane.is_ready, 60)
        worker.process.terminate()
        await until(lambda: worker.process.poll() is not None, 60)
        control_plane.statuses.clear()
        return float((worker.directory / ".has_benchmark").read_text())

    def edit():
        with contextlib.suppress(OSError):  # until the server waits at the pipe
            pipe = os.open(loading, os.O_WRONLY | os.O_NONBLOCK)
            server.write_text(slow)
            os.close(pipe)
            return True

    worker.spawn()
    await until(edit, 60)
    assert await score() > 200
    worker.spawn()
    assert await score() < 200


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_the_engine_ends_with_the_worker(worker, how):
    edit_profile(worker, "python server.py {host}", "python \\\n    server.py \\\n    {host}")
    port = int(worker.env["MODEL_SERVER_URL"].rpartition(":")[2])
    worker.spawn()
    await until(lambda: is_listening(port), 60)

    worker.process.send_signal(how)

    await until(lambda: not is_listening(port))


async def test_init_overwrites_nothing(worker):
    (server := worker.directory / "my model/server.py").write_text("mine")

    done = await worker.command("init", "my model")

    assert (done.returncode, server.read_text()) == (1, "mine")
    assert "there is already" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("python server.py", "absent-program", "cannot start absent-program"),
        ("packages: []", "packages: [./absent-folder]", "cannot install"),
    ],
)
async def test_an_engine_that_cannot_start_is_reported(worker, control_plane, old, new, said):
    edit_profile(worker, old, new)

    worker.spawn()

    assert said in await until(control_plane.error, 60)


async def test_another_program_on_the_engines_port_is_not_taken_for_it(worker):
    port = int(worker.env["MODEL_SERVER_URL"].rpartition(":")[2])
    with socket.create_server((HOST, port)):
        done = await worker.command("up")

    assert done.returncode == 1
    assert str(port) in done.stderr
    assert "MODEL_SERVER_URL" in done.stderr
