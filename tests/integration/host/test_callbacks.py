"""What a worker.py can ask for, against the real `vastai` package and a stand-in engine."""

import asyncio
import json

import aiohttp
import pytest

from tests.support.hosting import ask, hosting
from tests.support.jobs import post, submit, until_job
from tests.support.waiting import until

EVERYTHING = """
    seen, cancelled = [], []

    def parse(payload):
        seen.append(payload)
        if "refuse" in payload:
            raise JsonDataException({"refuse": "as asked"})
        return {"prompt": payload["text"].upper()}

    def weigh(payload):
        payload["weighed"] = True
        return {"BAD": float("nan")}.get(payload["prompt"], 7)

    async def describe(request, from_engine):
        envelope = await request.json()
        if envelope["payload"].get("break"):
            reply = web.StreamResponse()
            await reply.prepare(request)
            await reply.write(b"half")
            raise ValueError("broken")
        facts = [from_engine.status, request.query["q"], request.headers["X-Mine"]]
        return web.json_response([*facts, envelope["auth_data"]["request_idx"]], status=201)

    async def wait(seconds):
        seen.append(seconds)
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            cancelled.append(seconds)
            raise
        return "waited"

    class Upload(ApiPayload):
        def __init__(self, text): self.text = text
        for_test = classmethod(lambda cls: cls("sample"))
        from_json_msg = classmethod(lambda cls, message: cls(message["text"]))
        def count_workload(self): return len(self.text)
        def generate_payload_json(self): return {}
        def generate_payload_multipart(self):
            return {"file": ("a.txt", self.text.encode(), "text/plain")}

    class Custom(EndpointHandler):
        endpoint, healthcheck_endpoint = "/inner", None
        def __init__(self): super().__init__(has_benchmark=False)
        payload_cls = classmethod(lambda cls: Upload)
        make_benchmark_payload = call_remote_dispatch_function = None
        async def generate_client_response(self, request, from_engine):
            return web.Response(text=f"custom {from_engine.status}")

    async def state(request):
        return web.json_response({"seen": len(seen), "cancelled": cancelled})

    async def echo(request):
        return web.Response(text=request.match_info["name"] + await request.text())

    worker = worker_of(
        HandlerConfig("/plain", benchmark_config=SAMPLE, max_queue_time=None),
        HandlerConfig("/impatient", allow_parallel_requests=True, max_queue_time=0),
        HandlerConfig("/parsed", request_parser=parse, workload_calculator=weigh),
        HandlerConfig("/generated", response_generator=describe),
        HandlerConfig("/wait", remote_function=wait),
        HandlerConfig("/upload", payload_class=Upload),
        HandlerConfig("/custom", handler_class=Custom),
        HandlerConfig("/models/{name}", remote_function=wait),
    )
    worker.routes += [web.get("/state", state), web.route("*", "/open/{name}", echo)]

    async def main():
        await worker.run_async()

    asyncio.run(main())
"""


@pytest.fixture
async def hosted(make_worker):
    return await hosting(make_worker(), EVERYTHING).start()


async def state_of(worker):
    async with worker.http.get(f"{worker.url}/state") as reply:
        return await reply.json()


async def test_parser_and_calculator_make_the_engines_request(hosted, engine, control_plane):
    forged = hosted.ticket() | {"signature": "AAAA"}
    for route in ("/parsed", "/wait", "/models/x"):
        assert (await ask(hosted, route, ticket=forged, text="a", seconds=0))[0] == 401
    assert (await state_of(hosted))["seen"] == 0

    assert (await ask(hosted, "/parsed", text="good"))[0] == 200
    assert engine.calls[-1].payload == {"prompt": "GOOD", "weighed": True}
    await until(lambda: control_plane.total("cur_perf") == 7)
    assert (await ask(hosted, "/parsed", text="bad"))[0] == 200
    await until(lambda: control_plane.total("cur_perf") == 107)

    status, refusal = await ask(hosted, "/parsed", refuse=True)
    assert (status, refusal["payload"]) == (422, {"refuse": "as asked"})
    status, failure = await ask(hosted, "/parsed", no_text=True)
    assert (status, failure["cause"]) == (500, "callback_failed")
    assert len(engine.calls) == 2

    body = b'{"auth_data": %b, "payload": {"a":  1.50}}' % json.dumps(hosted.ticket()).encode()
    async with hosted.http.post(f"{hosted.url}/plain", data=body) as reply:
        assert (reply.status, engine.calls[-1].body) == (200, b'{"a":  1.50}')


async def test_generators_and_classes_answer_the_client(hosted, engine, control_plane):
    ticket, headers = hosted.ticket(), {"X-Mine": "yes", "X-Workergate-Job": "guessed"}
    answer = await ask(hosted, "/generated?q=a%20b", headers, ticket)
    assert answer == (201, [200, "a b", "yes", ticket["request_idx"]])

    ticket = hosted.ticket()
    with pytest.raises(aiohttp.ClientError):
        await ask(hosted, "/generated", ticket=ticket, **{"break": True})
    assert (await control_plane.deletion_of(ticket))["status"] == "Error"

    assert (await ask(hosted, "/upload", text="four"))[0] == 200
    assert b'filename="a.txt"\r\n\r\nfour' in engine.calls[-1].body
    assert await ask(hosted, "/custom", text="x") == (200, "custom 200")
    assert engine.calls[-1].path == "/inner"
    await until(lambda: control_plane.total("cur_perf") == 100 + 4 + 1)

    assert await ask(hosted, "/models/any", seconds=0) == (200, {"result": "waited"})
    assert (await ask(hosted, "/wait", unknown=1))[0] == 500
    async with hosted.http.put(f"{hosted.url}/open/a", data="b") as reply:
        assert await reply.text() == "ab"
    async with hosted.http.head(f"{hosted.url}/state") as reply:
        assert reply.status == 200
    assert (await ask(hosted, "/sample"))[0] == 404


async def test_a_generator_sees_the_ticket_of_a_job(make_worker):
    code = """
        async def echo(request, from_engine):
            return web.json_response(await request.json())

        worker_of(HandlerConfig("/echo", benchmark_config=SAMPLE, response_generator=echo)).run()
    """
    worker = await hosting(make_worker(), code).start()
    ticket, payload = worker.ticket() | {"note": "é\n"}, {"prompt": "a" * 400_000}

    claim = await submit(worker, {"route": "/echo", "payload": payload}, ticket)

    await until_job(worker, claim, "succeeded")
    assert await post(worker, "result", claim) == (200, {"auth_data": ticket, "payload": payload})


async def test_a_client_that_leaves_cancels_the_function_and_frees_the_queue(hosted, engine):
    slow = asyncio.create_task(ask(hosted, "/wait", seconds=60))

    async def has(key):
        return (await state_of(hosted))[key]

    await until(lambda: has("seen"))
    queued = asyncio.create_task(ask(hosted, "/plain"))
    await until(lambda: hosted.control_plane.last["num_requests_working"] == 2)
    assert (await ask(hosted, "/impatient"))[0] == 429
    assert not engine.calls

    slow.cancel()

    assert (await queued)[0] == 200
    assert await until(lambda: has("cancelled")) == [60]


async def test_the_files_benchmark_method_wins(make_worker, engine, control_plane):
    code = """
        method = BenchmarkConfig(generator=lambda: {"max_tokens": 50}, runs=3, concurrency=4,
                                 do_warmup=False)
        worker_of(HandlerConfig(
            "/a", allow_parallel_requests=True, benchmark_config=method,
            request_parser=lambda _: 1 / 0, workload_calculator=lambda p: p["max_tokens"],
        )).run()
    """
    engine.token_s = 0.01
    await hosting(make_worker(score=None, BENCHMARK_SECONDS=0.1), code).start()

    assert (len(engine.calls), engine.most_open) == (12, 4)
    assert 100 < control_plane.last["max_perf"] <= 400


async def test_the_files_own_score_and_variables_win(make_worker, engine, control_plane):
    code = """
        os.mkdir("own")
        os.chdir("own")
        open(".has_benchmark", "w").write("123")
        os.environ.update(UNSECURED="true", MASTER_TOKEN="the-files-token")
        worker_of().run()
    """
    worker = await hosting(make_worker(score=None), code).start()

    assert (control_plane.last["max_perf"], engine.calls) == (123, [])
    assert control_plane.last["mtoken"] == "the-files-token"
    async with worker.http.post(f"{worker.url}/plain", json={"payload": {}}) as reply:
        assert reply.status == 200


async def test_a_request_that_the_file_cannot_pass_to_its_engine_may_be_tried_elsewhere(
    make_worker, engine, control_plane
):
    code = """
        async def answer(_, reply):
            return web.json_response(await reply.json())

        worker_of(HandlerConfig("/own", response_generator=answer, benchmark_config=SAMPLE)).run()
    """
    worker = await hosting(make_worker(), code).start()
    worker.service("bencher").suspend()  # so that only the proxy can notice
    await engine.stop()

    assert (await ask(worker, "/own", ticket=(ticket := worker.ticket())))[0] == 503
    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    await until(lambda: not control_plane.is_ready())

    await engine.start()
    await until(control_plane.is_ready)
    assert (await ask(worker, "/own"))[0] == 200


async def test_the_score_follows_the_modules_beside_the_file(make_worker, engine):
    worker = hosting(make_worker(score=None, BENCHMARK_SECONDS=0.1), "worker_of().run()")
    file, details = worker.directory / "worker.py", worker.directory / ".has_benchmark.json"

    async def is_measured():
        before = len(engine.calls)
        await worker.start()
        worker.process.terminate()
        await until(lambda: worker.process.poll() is not None, 60)
        return len(engine.calls) > before

    assert await is_measured()
    assert '"code"' in details.read_text()
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert not await is_measured()
    (worker.directory / "model.py").write_text("SIZE = 2")
    assert await is_measured()
