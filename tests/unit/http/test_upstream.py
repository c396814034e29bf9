"""These tests run the engine client against a server that answers or fails as scripted."""

import asyncio
import contextlib

import pytest

from tests.support.waiting import HOST, free_port, until
from workergate.http import upstream
from workergate.http.upstream import Upstream, UpstreamError

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
JSON = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n"


@contextlib.asynccontextmanager
async def scripted(*script):
    """Answer each request with the next (bytes, whether to close). Yield the peers that asked."""
    steps, asked = iter(script), []

    async def serve(reader, writer):
        with (
            contextlib.closing(writer),
            contextlib.suppress(asyncio.IncompleteReadError, ConnectionError),
        ):
            while await reader.readuntil(b"{}"):
                asked.append(writer.get_extra_info("peername"))
                answer, close = next(steps)
                writer.write(answer)
                if close:
                    return

    server = await asyncio.start_server(serve, HOST, 0)
    with contextlib.closing(server):
        yield Upstream(f"http://{HOST}:{server.sockets[0].getsockname()[1]}", ""), asked


async def exchange(client):
    reply = await client.request("POST", "/", "application/json", b"{}")
    await until(lambda: reply.complete or reply.broken)
    result = reply.status, reply.take_body(), reply.complete
    client.release(reply)
    return result


@pytest.fixture(autouse=True)
def every_close_is_at_once(monkeypatch):
    monkeypatch.setattr(upstream, "_CLOSED_AT_ONCE_S", 60)


async def test_a_kept_connection_that_closes_at_once_is_retried_on_a_new_one():
    async with scripted((OK, False), (b"", True), (OK, False)) as (client, asked):
        assert [await exchange(client), await exchange(client)] == [(200, b"ok", True)] * 2

    assert asked[0] == asked[1] != asked[2]


@pytest.mark.parametrize(
    ("script", "at_once_s"),
    [
        ([(b"", True)], -1),  # it closed later, so the job may have started
        ([(b"HTTP/1.1 2", True)], 60),  # it had begun to answer
        ([(b"", True), (b"", True)], 60),  # the retry failed too
        ([(b"garbage\r\n\r\n", False)], 60),
    ],
)
async def test_a_job_that_may_have_started_is_not_sent_again(monkeypatch, script, at_once_s):
    monkeypatch.setattr(upstream, "_CLOSED_AT_ONCE_S", at_once_s)
    async with scripted((OK, False), *script, (OK, False)) as (client, asked):
        await exchange(client)
        with pytest.raises(UpstreamError):
            await exchange(client)

    assert len(asked) == 1 + len(script)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nto the end", (200, b"to the end", True)),
        (JSON + b'\r\n{"a":{}}', (200, b'{"a":{}}', True)),
        (JSON + b'\r\n{"a":{}', (200, b'{"a":{}', False)),
        (JSON + b"Content-Encoding: br\r\n\r\n{", (200, b"{", True)),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK, (200, b"ok", True)),
        (b"HTTP/1.1 204 No Content\r\n\r\n", (204, b"", True)),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", (200, b"cut", False)),
        (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ncut\r\n",
            (200, b"cut", False),
        ),
    ],
)
async def test_a_reply_is_complete_only_if_its_framing_or_its_type_says_so(answer, expected):
    async with scripted((answer, True)) as (client, _):
        assert await exchange(client) == expected


async def test_a_connection_is_not_kept_after_an_event_stream():
    stream = OK.replace(b"OK\r\n", b"OK\r\nContent-Type: text/event-stream\r\n")
    async with scripted((stream, False), (OK, False)) as (client, asked):
        assert [await exchange(client), await exchange(client)] == [(200, b"ok", True)] * 2

    assert asked[0] != asked[1]


async def test_an_engine_that_is_not_there_is_an_engine_error():
    with pytest.raises(UpstreamError, match="cannot be reached"):
        await exchange(Upstream(f"http://{HOST}:{free_port()}", ""))
