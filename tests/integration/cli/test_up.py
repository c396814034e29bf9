import json
import socket
import sys
from pathlib import Path

import pytest

from tests.support.traffic import assert_books_balance
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import MASTER_TOKEN, WORKERGATE


async def test_a_loading_worker_refuses_and_books_requests_until_it_is_ready(
    make_worker, engine, control_plane
):
    engine.healthy = False
    worker = make_worker(score=1234.5, CONTAINER_ID=42)
    worker.spawn()
    await until(
        lambda: (
            control_plane.statuses and control_plane.key_fetches and "listening" in worker.output()
        )
    )

    assert await worker.call(ticket := worker.ticket()) == 503
    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    loading = control_plane.last
    engine.healthy = True
    await until(control_plane.is_ready)

    assert (loading["id"], loading["mtoken"], loading["url"]) == (42, MASTER_TOKEN, worker.url)
    assert (loading["version"], loading["loadtime"], loading["max_perf"]) == ("1.1.0", 0, 0)
    assert (control_plane.last["max_perf"], control_plane.last["loadtime"] > 0) == (1234.5, True)
    assert await worker.call() == 200


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORKER_PORT", "three"),
        ("BACKEND", "nothing"),
        ("STATE_DIR", "/dev/null/x"),
        ("STATUS_PORT", None),
        ("REDIS_URL", "unix:///none.sock?timeuot=5"),
        ("TLS_CERT_FILE", "/no/such.pem"),
    ],
)
async def test_a_bad_setting_is_named_reported_and_fatal(make_worker, control_plane, name, value):
    tls = {"USE_SSL": "true", "TLS_KEY_FILE": value} if name == "TLS_CERT_FILE" else {}
    with socket.create_server((HOST, 0)) as taken:
        result = await make_worker(**tls).command("up", **{name: value or taken.getsockname()[1]})

    assert result.returncode == 1
    assert name in control_plane.error()
    assert f"Error: {control_plane.error()}\n" == result.stderr


async def test_a_second_start_exits_and_reports_nothing(worker, control_plane):
    for command, env in (("up", {}), ("up", {"WORKER_PORT": "three"}), ("proxy", {})):
        result = await worker.command(command, **env)

        assert result.returncode == 1
        assert f"another `workergate {command}`" in result.stderr
    assert not any(status["error_msg"] for status in control_plane.statuses)
    assert await worker.call() == 200


async def test_a_users_module_in_the_current_folder_shadows_nothing(make_worker):
    worker = make_worker(score=None, BENCHMARK_SECONDS=1)
    (worker.directory / "queue.py").write_text("raise SystemExit('the wrong queue')")

    worker.spawn([Path(sys.executable).with_name("workergate"), "up"])

    await until(worker.control_plane.is_ready, 60)


async def test_the_next_address_takes_over_with_the_users_own_redis(
    make_worker, control_plane, redis_url
):
    addresses = f"http://{HOST}:{free_port()}, {control_plane.url}/"
    worker = await make_worker(REPORT_ADDR=addresses, REDIS_URL=redis_url).start()

    ticket = worker.ticket()
    assert await worker.call(ticket) == 200

    await assert_books_balance(worker, [ticket])
    assert worker.service("redis-server") is None


async def test_the_older_protocol_sends_loadtime_once_a_boot(make_worker, control_plane):
    worker = await make_worker(PROTOCOL_VERSION="0.2.0").start()

    async def served_and_reported():
        reported = control_plane.total("cur_perf")
        assert await worker.call(worker.ticket(full=True)) == 200
        await until(lambda: control_plane.total("cur_perf") > reported)
        return sum(status["loadtime"] > 0 for status in control_plane.statuses)

    assert await served_and_reported() == 1
    worker.service("reporter").kill()
    assert await served_and_reported() == 1
    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0)
    await worker.start()
    assert await served_and_reported() == 2
    assert set(control_plane.deletion_posts[0]) == {
        "worker_id",
        "mtoken",
        "request_idxs",
        "success",
    }


async def test_a_public_key_that_cannot_be_fetched_is_an_error_until_it_can(
    make_worker, control_plane
):
    control_plane.key_name = None
    make_worker().spawn()

    assert "public key" in await until(control_plane.error, 60)
    assert not any(status["max_perf"] for status in control_plane.statuses)
    control_plane.key_name = "first"
    await until(control_plane.is_ready)


async def test_rotation_moves_an_earlier_boots_log_aside(make_worker):
    worker = make_worker(ROTATE_MODEL_LOG="true")
    worker.log("RuntimeError: Engine died yesterday")

    await worker.start()

    assert "yesterday" in worker.model_log.with_suffix(".log.old").read_text()
    assert "yesterday" not in worker.model_log.read_text()


@pytest.mark.parametrize("token", [MASTER_TOKEN, None])
async def test_an_update_needs_the_master_token(make_worker, state_dir, http, token):
    flag = state_dir / "force-update"
    worker = await make_worker(MASTER_TOKEN=token, FORCE_UPDATE_FILE=flag).start()

    async def ask(offered):
        headers = {} if offered is None else {"Authorization": offered}
        async with http.post(f"{worker.url}/pyworker/update", headers=headers) as reply:
            return reply.status, flag.exists()

    assert [await ask(offered) for offered in (None, "", "Bearer ", "é")] == [(401, False)] * 4
    for offered in (MASTER_TOKEN, f"Bearer {MASTER_TOKEN}"):
        assert await ask(offered) == ((200, True) if token else (401, False))


async def test_json_logs_name_the_request_and_hold_no_secret(make_worker):
    worker = await make_worker(LOG_FORMAT="json", LOG_LEVEL="debug", ENGINE_API_KEY="hush").start()
    ticket = worker.ticket()
    assert await worker.call(ticket, prompt="confidential") == 200
    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0)

    lines = [json.loads(line) for line in worker.output().splitlines()]

    assert [line["request_idx"] for line in lines if "request_idx" in line] == [
        ticket["request_idx"]
    ]
    for secret in ("confidential", "hush", MASTER_TOKEN, ticket["signature"]):
        assert secret not in worker.output()


async def test_a_boot_error_and_its_token_do_not_go_to_http_proxy(make_worker, control_plane):
    await make_worker().command("up", MAX_BODY_MB="lots", HTTP_PROXY=f"http://{HOST}:{free_port()}")

    assert "MAX_BODY_MB" in control_plane.error()


async def test_a_clock_that_is_set_back_changes_no_duration(make_worker, engine, control_plane):
    """Each service's `time.time` is an hour behind once a file exists."""
    worker = make_worker(STALL_SECONDS=2)
    (worker.directory / "sitecustomize.py").write_text(
        "import os, time\nreal = time.time\n"
        "time.time = lambda: real() - 3600 * os.path.exists('set-back')"
    )
    worker.env["PYTHONPATH"], engine.token_s = worker.directory, 0.4
    await worker.start()
    call = worker.call_in_background(ticket := worker.ticket(), stream=True)
    await until(lambda: engine.open)

    (worker.directory / "set-back").touch()

    assert await call == 200
    done = await control_plane.deletion_of(ticket)
    assert 3 < done["work_completed_at"] - done["work_started_at"] < 60
    assert not any(status["error_msg"] for status in control_plane.statuses)


async def test_cryptography_is_loaded_only_for_certificates(make_worker):
    worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None)
    worker.spawn([*WORKERGATE, "up"])
    await until(lambda: "the control plane knows" in worker.output(), 60)

    def libraries(name):
        return Path(f"/proc/{worker.service(name).pid}/maps").read_text()

    for name in ("proxy", "router"):
        assert ("/Crypto/" in libraries(name), "/cryptography/" in libraries(name)) == (True, False)
