"""`workergate load`, against the real router and stand-in workers."""

import asyncio
import json
import signal
import subprocess
import sys

from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.router import Router, answers, dies_mid_stream
from tests.support.server import StandInServer
from tests.support.waiting import HOST, until

# Drawing takes seconds, so most tests run as a user without the `charts` extra does.
WITHOUT_MATPLOTLIB = [
    sys.executable,
    "-c",
    "import sys; sys.modules['matplotlib'] = None; import workergate_cli.__main__",
]


async def load(router, *arguments, **env):
    process = await router.spawn("load", *arguments, program=WITHOUT_MATPLOTLIB, **env)
    stdout, stderr = (output.decode() for output in await process.communicate())
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def stored(directory):
    (path,) = directory.glob("load-*.json")
    return json.loads(path.read_text())


async def fails_in_an_event(request):
    stream = await start_stream(request)
    await stream.write_eof(sse({"error": {"message": "context is full"}}))
    return stream


async def test_every_request_is_counted_under_its_outcome_and_worker(router, join, state_dir):
    good, bad = await join(), await join(answers(429), dies_mid_stream, fails_in_an_event)

    result = await router.command("load", "-n", 10, "--rps", 50, "--route-by", "endpoint_id")

    assert result.returncode == 0, result.stderr
    results = stored(state_dir)
    summary = results["summary"]
    assert summary["outcomes"] == {"200": 7, "429": 1, "cut off": 1, "stream error": 1}
    counts = {url: (w["requests"], w["succeeded"]) for url, w in summary["workers"].items()}
    assert counts == {good.url: (5, 5), bad.url: (5, 2)}
    assert 0 < summary["first_token_s"]["max"] <= summary["latency_s"]["max"]
    assert results["ready_workers"][0] == [0, 2]
    assert len({envelope["payload"]["prompt"] for envelope in good.envelopes()}) == 5
    assert "context is full" in result.stdout
    (picture,) = state_dir.glob("load-*.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


async def test_requests_start_on_schedule_while_none_ends_and_ctrl_c_keeps_them(
    router, join, state_dir
):
    worker = await join(*[lambda _: asyncio.Event().wait()] * 150)
    process = await router.spawn("load", "-n", 150, "--rps", 500, program=WITHOUT_MATPLOTLIB)
    await until(lambda: len(worker.bodies) == 150)

    process.send_signal(signal.SIGINT)
    await process.communicate()

    assert stored(state_dir)["summary"]["outcomes"] == {"interrupted": 150}


async def test_a_rate_that_cannot_be_held_is_admitted(router, join, state_dir):
    worker = await join()
    process = await router.spawn("load", "-n", 20, "--rps", 10, program=WITHOUT_MATPLOTLIB)
    await until(lambda: worker.bodies)

    process.send_signal(signal.SIGSTOP)
    await asyncio.sleep(0.6)
    process.send_signal(signal.SIGCONT)

    assert b"fell behind" in (await process.communicate())[0]
    assert stored(state_dir)["summary"]["fell_behind"]


async def test_a_payload_file_is_sent_in_turn(router, join, state_dir):
    worker = await join()
    payloads = [{"prompt": "a", "max_tokens": 3}, {"prompt": "b", "max_tokens": 4}]
    text = json.dumps(payloads, indent=2)
    (state_dir / "mine.json").write_text(text, encoding="utf-8-sig", newline="\r\n")

    await load(router, "-n", 4, "--rps", 50, "--payload", "mine.json", "--no-stream")

    sent = [(e["auth_data"]["cost"], e["payload"]) for e in worker.envelopes()]
    expected = [(payload["max_tokens"], payload | {"stream": False}) for payload in payloads * 2]
    assert sorted(sent, key=str) == sorted(expected, key=str)
    assert stored(state_dir)["summary"]["first_token_s"] is None


async def test_a_slow_reply_times_out(router, join, state_dir):
    await join(lambda _: asyncio.Event().wait())

    await load(router, "-n", 1, "--timeout", 0.2)

    assert stored(state_dir)["summary"]["outcomes"] == {"timeout": 1}


async def test_a_failed_test_is_stored_and_can_be_drawn_later(router, state_dir):
    result = await load(router, "-n", 2, "--rps", 50)

    assert (result.returncode, stored(state_dir)["summary"]["outcomes"]) == (1, {"no worker": 2})
    assert "pip install matplotlib" in result.stdout
    (path,) = state_dir.glob("load-*.json")
    path.with_suffix(".png").write_text("an earlier picture")
    assert (await router.command("load", "--draw", path)).returncode == 0
    assert path.with_suffix(".png").read_text() == "an earlier picture"
    assert (state_dir / f"{path.stem}-2.png").read_bytes().startswith(b"\x89PNG")


class FlakyConsole(StandInServer):
    """Fails twice, then names an endpoint with a key and an id of its own."""

    def __init__(self):
        super().__init__()
        self.look_ups = 0
        self.queries = []

    def routes(self):
        return [web.get("/api/v0/endptjobs/", self._look_up), web.post("/route/", self._route)]

    async def _look_up(self, _):
        self.look_ups += 1
        endpoint = {"id": 77, "endpoint_name": "mine", "api_key": "endpoint-key"}
        return web.json_response({"results": [endpoint]}, status=200 if self.look_ups > 2 else 503)

    async def _route(self, request):
        self.queries.append(await request.json())
        return web.json_response({"status": "cold"})


async def test_the_endpoint_is_found_with_retries_and_routed_to_with_its_own_key(state_dir, http):
    async with FlakyConsole() as console:
        elsewhere = Router(state_dir, http, ROUTER_URL=f"http://{HOST}:{console.port}")
        await load(elsewhere, "-n", 1, "--endpoint", "mine", "--route-by", "endpoint_id")

    (query,) = console.queries
    assert (query["endpoint_id"], query["api_key"]) == (77, "endpoint-key")
    assert "endpoint-key" not in json.dumps(stored(state_dir))
