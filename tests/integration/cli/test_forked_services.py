"""The services of `workergate up` are forks of it, and must behave as programs of their own."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from redis import Redis

from tests.support.waiting import until
from tests.support.worker import WORKERGATE

SERVICES = ("proxy", "reporter", "bencher")
HOOK_WITH_A_THREAD = """
import atexit, os, pathlib
from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)
pool.submit(int).result()  # A fork would inherit the pool, but not its thread.
atexit.register(lambda: pathlib.Path(f"ended-{os.getpid()}").touch())

def weigh(payload, settings):
    return pool.submit(lambda: %d).result(timeout=5)
"""
HOOK_WITH_LOGS = """
import logging.handlers

file = open("file.log", "a")
log = logging.getLogger("mine")
log.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("logger.log")))

def weigh(payload, settings):
    print("weighed", file=file)
    log.warning("weighed")
    return 1
"""


def up_with(number, handler):
    """Return a command that starts `workergate up` with this way of handling a signal."""
    handle = f"import os, signal, sys; signal.signal({number}, signal.{handler.name})"
    return [
        sys.executable,
        "-c",
        f"{handle}; os.execv(sys.argv[1], sys.argv[1:])",
        *WORKERGATE,
        "up",
    ]


def write_hook(directory, code):
    (directory / "mine.py").write_text(code)
    profile = directory / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {workload: 'mine:weigh'}}")
    return profile


async def start_in_a_new_interpreter(worker):
    worker.spawn([*WORKERGATE, "up"])
    await until(worker.control_plane.is_ready, 60)
    return worker


async def test_each_has_its_name_and_shares_its_memory_also_after_a_restart(make_worker):
    worker = await start_in_a_new_interpreter(make_worker())
    await worker.restart_proxy()

    for name in SERVICES:
        service = worker.service(name)
        memory = service.memory_full_info()
        assert (service.name(), service.cmdline()[:2]) == (name, ["workergate", name])
        assert memory.uss < memory.rss / 2
    assert await worker.call() == 200


async def test_a_service_inherits_no_descriptor_and_no_blocked_signal(make_worker):
    worker = await start_in_a_new_interpreter(make_worker())

    def descriptors(pid):
        held = (path for path in Path(f"/proc/{pid}/fd").iterdir() if int(path.name) > 2)
        return {str(path.resolve()).rpartition("/")[2] for path in held}

    of_up = descriptors(worker.process.pid)
    assert "up.lock" in of_up
    assert psutil.Process(worker.process.pid).num_threads() == 1  # or a fork could deadlock
    for name in SERVICES:
        pid = worker.service(name).pid
        assert not descriptors(pid) & of_up
        assert f"SigBlk:\t{0:016}" in Path(f"/proc/{pid}/status").read_text()


async def test_a_hook_is_imported_by_the_proxy_itself_at_each_start(
    make_worker, control_plane, tmp_path
):
    profile = write_hook(tmp_path, HOOK_WITH_A_THREAD % 7)
    worker = await make_worker(ENGINE_PROFILE=profile, WORKLOAD_MODE="requested").start()
    assert await worker.call() == 200
    await until(lambda: control_plane.total("cur_perf") == 7)
    first_proxy = worker.service("proxy").pid

    write_hook(tmp_path, HOOK_WITH_A_THREAD % 100)
    await worker.restart_proxy("terminate")

    assert (worker.directory / f"ended-{first_proxy}").exists()
    assert await worker.call() == 200
    await until(lambda: control_plane.total("cur_perf") == 107)


async def test_what_a_hook_has_written_is_in_its_files_after_a_stop(make_worker, tmp_path):
    profile = write_hook(tmp_path, HOOK_WITH_LOGS)
    worker = await make_worker(ENGINE_PROFILE=profile, WORKLOAD_MODE="requested").start()
    assert await worker.call() == 200

    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0)

    for name in ("file.log", "logger.log"):
        assert (worker.directory / name).read_text() == "weighed\n"


async def test_ctrl_c_during_a_hooks_import_shows_no_traceback(make_worker, tmp_path):
    profile = write_hook(tmp_path, "import time\nprint('importing', flush=True)\ntime.sleep(60)")
    worker = make_worker(ENGINE_PROFILE=profile)
    worker.spawn(up_with(signal.SIGINT, signal.SIG_DFL))
    await until(lambda: "importing" in worker.output(), 60)

    os.killpg(worker.process.pid, signal.SIGINT)
    await until(lambda: worker.process.poll() is not None)

    assert worker.output().split() == ["importing", "Aborted!"]


async def test_it_restarts_a_service_even_if_its_starter_ignores_sigchld(make_worker):
    worker = make_worker()
    worker.spawn(up_with(signal.SIGCHLD, signal.SIG_IGN))
    await until(worker.control_plane.is_ready, 60)

    await worker.restart_proxy()

    assert "proxy ended with status -9" in worker.output()


async def test_a_hook_that_ends_its_process_at_import_is_a_boot_error(
    make_worker, control_plane, tmp_path
):
    profile = write_hook(tmp_path, "import os\nos._exit(3)")

    result = await make_worker(ENGINE_PROFILE=profile).command("up")

    assert result.returncode == 1
    assert control_plane.error() == "loading the hooks of mine ended with status 3"


async def test_python_m_lets_no_file_in_the_current_folder_shadow_a_library(make_worker):
    worker = make_worker()
    for name in ("queue", "uvloop", "redis"):
        (worker.directory / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")

    await start_in_a_new_interpreter(worker)

    assert await worker.call() == 200


async def test_what_redis_says_is_logged_while_it_runs(worker):
    with Redis(unix_socket_path=str(worker.directory / "redis.sock")) as redis:
        redis.eval("redis.log(redis.LOG_WARNING, 'hello')", 0)

    await until(lambda: re.search("redis-server: .*hello", worker.output()))


def test_unused_packages_are_not_imported_but_still_can_be():
    code = f"""
import sys
from workergate_cli.launch.services import import_services
import_services({SERVICES})
unused = "opentelemetry aiodns rq docker rich workergate_router workergate_jobs"
print(sorted(set(unused.split()) & set(sys.modules)))
import opentelemetry.sdk.trace
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
