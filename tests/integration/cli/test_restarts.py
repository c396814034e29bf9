"""An engine or a hosted file that stays failed is started again, with all its processes."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.hosting import ask, hosting
from tests.support.waiting import HOST, free_port, until
from workergate.runtime.restart_pipe import ask_for_restart

QUICKLY = {"RESTART_SECONDS": 1, "PROBE_SECONDS": 0.2}
# A stand-in for ComfyUI's wrapper: after one request to /give-up it stays unwell for good.
SERVER = """
import http.server, os, sys

class Handler(http.server.BaseHTTPRequestHandler):
    status = 200

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/give-up":
            Handler.status = 502
        self.send_response(Handler.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET

os.setpgrp()  # as under supervisord
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
with open("pids", "a") as pids:
    print(os.getpid(), file=pids)
print("startup complete", flush=True)
server.serve_forever()
"""
STARTS_ITS_ENGINE = """
    log = open(os.environ["MODEL_LOG"], "a")
    subprocess.Popen([sys.executable, "server.py", os.environ["ENGINE_PORT"]], stdout=log)
    worker_of().run()
"""


def engines_of(worker):
    return [int(pid) for pid in (worker.directory / "pids").read_text().split()]


async def assert_it_is_replaced(worker, route):
    await until(worker.control_plane.error, 60)
    await until(lambda: len(engines_of(worker)) == 2, 60)
    await until(worker.control_plane.is_ready, 60)

    assert (await ask(worker, route))[0] == 200
    first = engines_of(worker)[0]
    assert not psutil.pid_exists(first) or psutil.Process(first).status() == psutil.STATUS_ZOMBIE


async def test_a_launched_wrapper_that_has_given_up_is_restarted(make_worker):
    url = f"http://{HOST}:{free_port()}"
    worker = make_worker(BACKEND=None, ENGINE_PROFILE="p.yaml", MODEL_SERVER_URL=url, **QUICKLY)
    (worker.directory / "server.py").write_text(SERVER)
    (worker.directory / "start.sh").write_text(f'"{sys.executable}" server.py "$1" & wait')
    (worker.directory / "p.yaml").write_text(
        "{launch: {command: 'sh start.sh {port}'}, health: {route: /health}, score: 100,"
        " routes: {/work: {}, /give-up: {}}}"
    )
    await worker.start()

    assert (await ask(worker, "/give-up"))[0] == 502

    await assert_it_is_replaced(worker, "/work")


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_an_engine_that_a_file_has_started_is_restarted(make_worker, fate):
    worker = hosting(make_worker(**QUICKLY), STARTS_ITS_ENGINE)
    worker.env["ENGINE_PORT"] = free_port()
    (worker.directory / "server.py").write_text(SERVER)
    await worker.start()

    os.kill(engines_of(worker)[0], fate)

    await assert_it_is_replaced(worker, "/plain")


async def test_a_file_whose_callback_never_returns_is_restarted(make_worker, control_plane):
    code = """
        import time
        def parse(payload):
            time.sleep(payload["seconds"])
            return payload
        worker_of(HandlerConfig("/a", benchmark_config=SAMPLE, request_parser=parse)).run()
    """
    worker = await hosting(make_worker(STALL_SECONDS=2, **QUICKLY), code).start()

    assert (await ask(worker, "/a", seconds=1000))[0] == 500

    await until(control_plane.error)
    await until(control_plane.is_ready, 60)
    assert (await ask(worker, "/a", seconds=0))[0] == 200


def test_nothing_but_a_pipe_with_a_listener_is_written_to(tmp_path):
    (file := tmp_path / "file").write_text("kept")
    (link := tmp_path / "link").symlink_to(file)
    os.mkfifo(unheard := tmp_path / "unheard")

    assert not any(map(ask_for_restart, (file, link, unheard, tmp_path / "missing")))
    assert file.read_text() == "kept"
