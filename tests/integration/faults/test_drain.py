import os
import signal

import aiohttp
import pytest

from tests.support.waiting import until


def to_the_process(worker):
    worker.process.terminate()


def to_the_group(worker):
    os.killpg(worker.process.pid, signal.SIGTERM)


def to_each_service_too(worker):
    for process in worker.processes():
        if process.name() != "redis-server":
            process.terminate()


@pytest.mark.parametrize("send_sigterm", [to_the_process, to_the_group, to_each_service_too])
async def test_sigterm_finishes_open_work_and_reports_it(
    make_worker, engine, control_plane, send_sigterm
):
    worker = await make_worker(MAX_CONCURRENCY=1).start()
    running, queued, late = tickets = [worker.ticket() for _ in range(3)]
    stream = worker.call_in_background(running, stream=True, hold="stream")
    await until(lambda: engine.open)
    waiting = worker.call_in_background(queued)
    await until(lambda: control_plane.last["num_requests_working"] == 2)
    children = worker.processes()[1:]

    send_sigterm(worker)
    await until(lambda: not control_plane.is_ready())
    assert await worker.call(late) == 503
    engine.release("stream")

    assert [await stream, await waiting] == [200, 200]
    await until(lambda: worker.process.poll() == 0)
    booked = {each["request_idx"]: each["status"] for each in control_plane.deletions}
    assert [booked[each["request_idx"]] for each in tickets] == ["Success", "Success", "Rejected"]
    assert (control_plane.total("cur_perf"), control_plane.last["cur_load"]) == (20, 0)
    assert not any(child.is_running() for child in children)


async def test_an_idle_worker_stops_without_waiting_for_silence(make_worker):
    worker = await make_worker(PROXY_SILENCE_SECONDS=1000, DRAIN_SECONDS=1000).start()

    worker.process.terminate()

    await until(lambda: worker.process.poll() == 0)


async def test_a_second_ctrl_c_cuts_open_work_and_still_reports_it(
    make_worker, engine, control_plane
):
    worker = await make_worker(PROXY_SILENCE_SECONDS=1000, DRAIN_SECONDS=1000).start()
    worker.call_in_background(ticket := worker.ticket(), hold="forever")
    await until(lambda: engine.open)

    worker.process.send_signal(signal.SIGINT)
    await until(lambda: not control_plane.is_ready())
    worker.process.send_signal(signal.SIGINT)

    await until(lambda: worker.process.poll() == 0)
    assert (await control_plane.deletion_of(ticket))["status"] == "Error"


async def test_a_stream_that_outlasts_the_grace_is_cut_and_booked_as_an_error(
    make_worker, engine, control_plane
):
    worker = await make_worker(DRAIN_SECONDS=8).start()
    stream = worker.call_in_background(ticket := worker.ticket(), stream=True, hold="forever")
    await until(lambda: engine.open)

    worker.process.terminate()

    with pytest.raises(aiohttp.ClientPayloadError):
        await stream
    await until(lambda: worker.process.poll() == 0)
    assert (await control_plane.deletion_of(ticket))["status"] == "Error"
    assert control_plane.last["cur_load"] == 0


async def test_reports_that_a_stop_could_not_deliver_go_out_at_the_next_start(
    make_worker, control_plane
):
    worker = await make_worker(DRAIN_SECONDS=3).start()
    control_plane.fault = "down"
    assert await worker.call(ticket := worker.ticket()) == 200

    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0)
    control_plane.fault = None
    await worker.start()

    assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    assert control_plane.total("cur_perf") == 10
