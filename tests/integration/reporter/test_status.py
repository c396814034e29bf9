import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.traffic import status_of
from tests.support.waiting import is_listening, until


async def status_when(worker, condition):
    async def found():
        status = await status_of(worker)
        return condition(status) and status

    await until(lambda: is_listening(worker.env["STATUS_PORT"]))
    return await until(found)


async def test_status_says_what_is_awaited_and_which_line_failed_the_worker(make_worker, engine):
    engine.healthy = False
    worker = make_worker()
    worker.spawn()
    loading = await status_when(worker, lambda status: "/health" in status["waiting_for"])
    assert (loading["state"], loading["ready"]) == ("loading", False)

    worker.log("RuntimeError: Engine core \x07failed")
    await status_when(worker, lambda status: status["state"] == "failed")
    printed = await worker.command("status")

    assert printed.returncode == 1
    assert "RuntimeError: Engine core" in printed.stdout
    assert "\x07" not in printed.stdout


async def test_status_shows_the_queue_and_an_unacknowledged_backlog(
    make_worker, engine, control_plane
):
    worker = await make_worker(MAX_CONCURRENCY=1).start()
    control_plane.fault = "down"
    assert await worker.call() == 200
    for _ in range(3):
        worker.call_in_background(hold="all")

    status = await status_when(
        worker, lambda s: s["longest_wait_s"] > 1 and s["report_problem"] and s["load"] == 30
    )
    printed = await worker.command("status")

    assert (status["working"], status["waiting"], status["backlog"]) == (3, 2, 1)
    assert status["last_report"]["address"] == control_plane.url
    assert set(status["services"]) == {"proxy", "bencher", "redis", "reporter"}
    assert printed.returncode == 0
    assert "3 open, 2 waiting, the longest for" in printed.stdout
    assert "status 503" in printed.stdout
    assert json.loads((await worker.command("status", "--json")).stdout)["score"] == 1e9


async def test_status_without_a_worker_says_how_to_find_one(make_worker):
    printed = await make_worker().command("status")

    assert printed.returncode == 1
    assert "start the worker, or set STATUS_PORT" in printed.stderr


async def test_metrics_count_outcomes_refusals_and_times(worker, engine, http):
    engine.token_s, engine.gauges = 0.02, {"vllm:num_requests_waiting": 4}
    assert [await worker.call(), await worker.call(stream=True)] == [200, 200]
    assert await worker.call(worker.ticket() | {"signature": "AAAA"}) == 401
    await status_when(
        worker,
        lambda s: (
            s["refusals"] and s["outcomes"]["served"] == 2 and (s["engine"] or {}).get("waiting")
        ),
    )

    async with http.get(f"{worker.status_url}/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    assert values["workergate_requests_total", "served"] == 2
    assert values["workergate_refusals_total", "bad_ticket"] == 1
    assert values["workergate_engine_waiting_requests",] == 4
    assert values["workergate_duration_seconds_bucket", "0.1"] == 0
    for name in ("queue", "first_byte", "duration"):
        assert values[f"workergate_{name}_seconds_count",] == 2
