"""A hosted worker.py that is slow to start, fails, or is of a kind that cannot run."""

import signal

import psutil
import pytest

from tests.support.engine import READY_LINE
from tests.support.hosting import OPENING, ask, hosting, write_file
from tests.support.waiting import is_listening, until

WITH_CHILDREN = """
    script = "sleep 600 & echo $! >>children"
    subprocess.run(["sh", "-c", script], start_new_session=True)  # as a daemon leaves its parent

    class Life:
        async def __aenter__(self): pass
        async def __aexit__(self, *_): open("exited", "w").close()

    async def die(number):
        os.kill(os.getpid(), number)

    worker_of(
        HandlerConfig("/plain", benchmark_config=SAMPLE),
        HandlerConfig("/die", remote_function=die),
        lifecycle=Life(),
    ).run()
"""
WITH_AN_EXECUTOR = """
    from concurrent.futures import ThreadPoolExecutor
    (pool := ThreadPoolExecutor()).submit(print)
"""
IN_A_THREAD = """
    import threading
    threading.Timer(0.2, lambda: 1 / 0).start()
"""


def children_of(worker):
    pids = map(int, (worker.directory / "children").read_text().split())
    return [psutil.pid_exists(pid) for pid in pids]


async def test_a_crash_is_reported_and_leaves_no_child_behind(make_worker, control_plane):
    worker = await hosting(make_worker(), WITH_CHILDREN).start()
    ticket = worker.ticket()

    assert (await ask(worker, "/die", ticket=ticket, number=signal.SIGKILL))[0] == 502

    assert await until(control_plane.error) == "worker.py has ended on signal 9"
    assert (await control_plane.deletion_of(ticket))["status"] == "Error"
    await until(control_plane.is_ready)
    assert children_of(worker) == [False, True]
    assert (await ask(worker, "/plain"))[0] == 200


async def test_a_request_whose_parser_kills_the_file_is_not_told_to_try_again(make_worker):
    code = """
        deadly = HandlerConfig("/a", benchmark_config=SAMPLE, request_parser=lambda _: os._exit(3))
        worker_of(deadly).run()
    """
    worker = await hosting(make_worker(), code).start()

    status, reply = await ask(worker, "/a")

    assert (status, reply["cause"]) == (500, "callback_failed")


@pytest.mark.parametrize("how", ["terminate", "kill"])
async def test_a_stop_leaves_the_lifecycle_and_no_child(make_worker, how):
    worker = await hosting(make_worker(), WITH_CHILDREN).start()

    getattr(worker.process, how)()

    await until(lambda: children_of(worker) == [False])
    assert (worker.directory / "exited").exists()


async def test_a_failed_import_is_reported_until_the_file_is_mended(make_worker, control_plane):
    worker = make_worker(ENGINE_API_KEY="engine-secret")
    hosting(worker, "raise KeyError(os.environ['ENGINE_API_KEY'])")
    worker.spawn()

    line = OPENING.count("\n") + 1
    assert await until(control_plane.error) == f"worker.py raised KeyError: '<key>' (line {line})"

    write_file(worker, "worker_of().run()")
    worker.log(READY_LINE)
    await until(control_plane.is_ready)


async def test_a_slow_import_is_loading_and_no_error(make_worker, control_plane):
    code = """
        import time
        while not os.path.exists("go"):
            time.sleep(0.05)
        worker_of().run()
    """
    worker = hosting(make_worker(), code)
    worker.spawn()

    async def is_awaited():
        return "worker.py to call run" in (await worker.command("status")).stdout

    await until(lambda: is_listening(worker.port))
    await until(is_awaited)
    assert (await ask(worker, "/plain"))[0] == 503
    worker.log(READY_LINE)
    (worker.directory / "go").touch()

    await until(control_plane.is_ready)
    assert not any(status["error_msg"] for status in control_plane.statuses)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        (WITH_AN_EXECUTOR, "worker.py has ended without calling run"),
        (IN_A_THREAD, "worker.py raised ZeroDivisionError"),
        ("from lib.backend import Backend", "imports lib.backend, as forks of the PyWorker did"),
        ("worker_of(model_server_port=None).run()", "give model_server_url as http://HOST, and"),
    ],
)
async def test_what_cannot_run_is_named(make_worker, control_plane, code, error):
    hosting(make_worker(), code).spawn()

    assert error in await until(control_plane.error)


async def test_a_deployment_is_refused_by_name(make_worker, control_plane):
    worker = hosting(make_worker(), "")
    (worker.directory / "worker.py").write_text("from vastai import Deployment\nraise SystemExit")
    worker.spawn()

    assert "Deployments are not supported" in await until(control_plane.error)


async def test_patched_internals_are_warned_of(make_worker):
    code = """
        from vastai.serverless.server.lib import backend
        backend.Backend._Backend__run_benchmark = None
        worker = worker_of()
        worker.backend.metrics._model_loaded(5)
        release = lambda: worker.backend.sessions.clear()
        web.AppRunner = None
        worker.run()
    """
    worker = await hosting(make_worker(), code).start()

    status = (await worker.command("status")).stdout
    assert "changes Backend._Backend__run_benchmark" in status
    assert "changes backend.metrics._model_loaded" in status
    assert "changes backend.sessions" in status
    assert "changes web.AppRunner" in status


async def test_a_file_in_vasts_layout_runs_from_any_folder_and_finds_vasts_variables(make_worker):
    code = """
        from .beside import NAME
        os.environ.setdefault(NAME, "not-a-number")
        worker_of().run()
    """
    worker = hosting(make_worker(), code)
    (folder := worker.directory / "my-repository/workers/mine").mkdir(parents=True)
    (folder / "beside.py").write_text("from workers import mine\nNAME = 'CONTAINER_ID'")
    worker.env["WORKER_FILE"] = (worker.directory / "worker.py").rename(folder / "worker.py")

    await worker.start()

    assert (await ask(worker, "/plain"))[0] == 200


async def test_an_engine_on_one_of_our_ports_is_named(make_worker):
    worker = hosting(make_worker(), "worker_of(model_server_port=os.environ['STATUS_PORT']).run()")
    worker.spawn()

    await until(lambda: worker.process.poll() == 1)
    assert "the engine and STATUS_PORT both use port" in worker.output()
