"""The loads. Each returns what one unit of its work cost a subject in CPU seconds."""

import asyncio
import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass

from aiohttp import web

from benchmarks.engine import TOKEN

PAYLOAD = {"model": "stand-in", "prompt": "word " * 250, "max_tokens": 100}
KEY = "sk-7e41b09c25d3a86f1c94"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
WITH_ROUTER = {"ROUTER_API_KEY": KEY, "REPORT_ADDR": None}
SETTLE_S = 1.5  # the last reports belong to the cost
_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer %s"
local bodies, sent = {}, 0
for line in io.lines("%s") do bodies[#bodies + 1] = line end
function request()
    sent = sent %% #bodies + 1
    return wrk.format(nil, nil, nil, bodies[sent])
end
"""


@dataclass
class WrkResult:
    requests: int
    median_s: float


def envelope(subject, **ticket):
    return {"auth_data": subject.worker.ticket(**ticket), "payload": PAYLOAD}


async def wrk(subject, url, bodies, connections, seconds, *, refused=False):
    lines, script = (subject.worker.directory / f"{name}-{refused}" for name in ("bodies", "lua"))
    lines.write_text("\n".join(map(json.dumps, bodies)))
    script.write_text(_SCRIPT % (KEY, lines))
    options = [
        "-t1",
        f"-c{connections}",
        f"-d{seconds}s",
        "--timeout=30s",
        "--latency",
        "-s",
        script,
    ]
    command = ["wrk", *options, f"{url}/v1/completions"]
    report = await asyncio.to_thread(subprocess.check_output, command, text=True)
    if ("Non-2xx" in report) != refused or "Socket errors" in report:
        raise RuntimeError(f"some requests failed:\n{report}")
    median, unit = re.search(r"50%\s+([\d.]+)(\w+)", report).groups()
    requests = int(re.search(r"(\d+) requests in", report)[1])
    return WrkResult(requests, float(median) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit])


async def _cost(subject, work):
    before = subject.cpu_s()
    units = await work
    await asyncio.sleep(SETTLE_S)
    return (subject.cpu_s() - before) / units


async def small_requests(subject, connections=64, seconds=5, url=None, body=None):
    async def work():
        bodies = [body] if body else [envelope(subject) for _ in range(5000)]
        return (await wrk(subject, url or subject.url, bodies, connections, seconds)).requests

    return await _cost(subject, work())


async def added_latency_s(subject, engine_url, url=None, body=None):
    bodies = [body or envelope(subject)]
    direct = await wrk(subject, engine_url, bodies, connections=1, seconds=1)
    through = await wrk(subject, url or subject.url, bodies, connections=1, seconds=2)
    await asyncio.sleep(SETTLE_S)
    return through.median_s - direct.median_s


def _body(subject, **fields):
    """nginx does not take the envelope off, so the engine gets the bare payload from it."""
    payload = PAYLOAD | fields
    if subject.url == subject.worker.router_url or subject.worker.process is None:
        return json.dumps(payload).encode()
    return json.dumps(envelope(subject) | {"payload": payload}).encode()


async def _post_each(subject, bodies, connections, tokens=0):
    async def client(queue):
        for body in queue:
            url = f"{subject.url}/v1/completions"
            async with subject.worker.http.post(url, data=body, headers=HEADERS) as reply:
                reply.raise_for_status()
                if (await reply.read()).count(TOKEN.encode()) < tokens:
                    raise RuntimeError("a reply was shorter than the load should make it")

    queue = iter(bodies)
    await asyncio.gather(*(client(queue) for _ in range(connections)))
    return len(bodies)


async def fully_signed_requests(subject, count=8000):
    """Each ticket works once, so wrk's loop over its bodies cannot be used."""
    bodies = [json.dumps(envelope(subject, full=True)).encode() for _ in range(count)]
    return await _cost(subject, _post_each(subject, bodies, connections=64))


async def share_left_by_forgeries(subject, forgers=640, seconds=5):
    """Valid requests a second beside a flood of forged tickets, over their rate alone."""
    valid, forged = [envelope(subject)], [envelope(subject) for _ in range(1000)]
    for body in forged:
        signature = b"\x01" + os.urandom(255)  # below the modulus, so that it is worked through
        body["auth_data"]["signature"] = base64.b64encode(signature).decode()
    alone = await wrk(subject, subject.url, valid, 64, seconds)
    beside, _ = await asyncio.gather(
        wrk(subject, subject.url, valid, 64, seconds),
        wrk(subject, subject.url, forged, forgers, seconds, refused=True),
    )
    return beside.requests / alone.requests


async def large_requests(subject, engine, megabytes, count):
    async def swallow(_):
        engine.calls.clear()
        return web.json_response({})

    engine.handlers["swallow"] = swallow
    body = _body(subject, handler="swallow", image="A" * megabytes * 10**6)
    return await _cost(subject, _post_each(subject, [body] * count, connections=1))


async def stream_chunks(subject, engine, streams, chunks, seconds):
    """`engine` is a WritingEngine."""
    engine.token_s = seconds / chunks
    bodies = [_body(subject, stream=True, max_tokens=chunks) for _ in range(streams)]
    return await _cost(subject, _post_each(subject, bodies, streams, chunks)) / chunks


async def idle_cpu_share(subject, seconds=10):
    before = subject.cpu_s()
    await asyncio.sleep(seconds)
    return (subject.cpu_s() - before) / seconds
