"""This module runs a hosted file's callbacks for the proxy and the bencher, on the file's loop."""

import asyncio
import json
import logging
import math
import secrets
from dataclasses import dataclass
from typing import Any

from aiohttp import ClientConnectorError, web

log = logging.getLogger("workergate")

_JOB_HEADER = "X-Workergate-Job"
_WORKLOAD_HEADER = "X-Workergate-Workload"
_UNSENT_HEADER = "X-Workergate-Unsent"
_DEFAULT_WORKLOAD = 100.0
_SHOWN_CHARACTERS = 300


def is_remote(handler: Any) -> bool:
    names = ("remote_function", "remote_dispatch_function")  # the second in the oldest versions
    return any(getattr(handler, name, None) for name in names)


@dataclass
class _HeldRequest:
    handler: Any
    payload: Any
    begun: asyncio.Event


class Callbacks:
    def __init__(self) -> None:
        self._backend: Any = None
        self._handlers: list[Any] = []
        self._held: dict[str, _HeldRequest] = {}

    def application(self, backend: Any, handlers: list[Any]) -> web.Application:
        self._backend, self._handlers = backend, handlers
        calls = web.Application(client_max_size=0)
        for number in range(len(handlers)):
            calls.router.add_post(f"/parsed/{number}", self._parse)
            calls.router.add_post(f"/relayed/{number}", self._parse_and_hold)
        calls.router.add_post("/sample", self._sample)
        calls.router.add_post("/alive", self._alive)
        return calls

    async def _alive(self, _: web.Request) -> web.Response:
        """Answer a liveness probe. It gets no answer while a callback blocks the event loop."""
        return web.Response()

    async def _parse(self, request: web.Request) -> web.Response:
        """Turn a client's payload into the engine's, which the proxy then sends itself."""
        given = await _json(request)
        try:
            payload = self._handler(request).payload_cls().from_json_msg(given)
        except Exception as error:
            raise _error_response(error, "payload") from None
        headers = {_WORKLOAD_HEADER: str(_workload(payload))}
        return web.Response(
            body=json.dumps(payload.generate_payload_json()).encode(), headers=headers
        )

    async def _parse_and_hold(self, request: web.Request) -> web.StreamResponse:
        """Parse a request and send its workload to the proxy, which decides whether to admit it.

        The request is kept until `answer` takes it, or until the proxy disconnects.
        """
        handler, envelope = self._handler(request), await _json(request)
        # The proxy has verified the ticket. Under UNSECURED, or in a session, it may be partial.
        ticket = dict.fromkeys(("cost", "endpoint", "reqnum", "request_idx", "signature", "url"))
        envelope["auth_data"] = ticket | (envelope.get("auth_data") or {})
        try:
            payload = handler.get_data_from_request(envelope)[1]
        except Exception as error:
            raise _error_response(error, "") from None
        name, job = secrets.token_hex(), _HeldRequest(handler, payload, asyncio.Event())
        reply = web.StreamResponse(
            headers={_WORKLOAD_HEADER: str(_workload(payload)), _JOB_HEADER: name}
        )
        self._held[name] = job
        try:
            await reply.prepare(request)
            await job.begun.wait()
        finally:
            self._held.pop(name, None)
        return reply

    async def answer(self, request: web.Request) -> web.StreamResponse:
        """Serve a request that `_parse_and_hold` has kept, once the proxy has admitted it."""
        if (job := self._held.pop(request.headers.get(_JOB_HEADER, ""), None)) is None:
            raise web.HTTPUnauthorized
        job.begun.set()
        if is_remote(job.handler):
            return web.json_response({"result": await _call_remote(job.handler, job.payload)})
        try:
            from_engine = await self._call_engine(job.handler, job.payload)
        except ClientConnectorError:
            return web.Response(status=503, headers={_UNSENT_HEADER: "1"})
        async with from_engine:
            reply: web.StreamResponse = await job.handler.generate_client_response(
                request, from_engine
            )
            # The reply may still be reading from the engine's connection.
            await reply.prepare(request)
            await reply.write_eof()
        return reply

    async def _sample(self, _: web.Request) -> web.Response:
        """Send one benchmark request, bypassing the request parser and the response generator."""
        handler, workload, failure = self._backend.benchmark_handler, 0.0, ""
        try:
            payload = handler.make_benchmark_payload()
            workload = _workload(payload)
            if is_remote(handler):
                await _call_remote(handler, payload)
            else:
                async with await self._call_engine(handler, payload) as reply:
                    body = await reply.read()
                if reply.status != 200:
                    text = body[:_SHOWN_CHARACTERS].decode(errors="replace")
                    failure = f"{handler.endpoint} answered {reply.status}: {text}"
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return web.json_response({"workload": workload, "failure": failure})

    def _handler(self, request: web.Request) -> Any:
        return self._handlers[int(request.path.rpartition("/")[2])]

    async def _call_engine(self, handler: Any, payload: Any) -> Any:
        """Call the engine through the package's own method, which also encodes forms."""
        return await self._backend._Backend__call_api(handler=handler, payload=payload)


async def _call_remote(handler: Any, payload: Any) -> Any:
    return await handler.call_remote_dispatch_function(params=payload.generate_payload_json())


async def _json(request: web.Request) -> Any:
    try:
        return json.loads(await request.read())
    except (ValueError, RecursionError):
        raise web.HTTPUnprocessableEntity(text='{"payload": "it cannot be read"}') from None


def _error_response(error: Exception, key: str) -> web.HTTPException:
    """Return 422, with the package's usual body, for a JsonDataException, and otherwise 500."""
    if not any(kind.__name__ == "JsonDataException" for kind in type(error).__mro__):
        log.error("a callback has failed", exc_info=error)
        return web.HTTPInternalServerError()
    message: Any = getattr(error, "message", "")
    text = message if isinstance(message, dict) and not key else {key or "payload": message}
    return web.HTTPUnprocessableEntity(text=json.dumps(text, default=str))


def _workload(payload: Any) -> float:
    """Return a payload's workload, or the default if its calculation fails.

    The package guards a `workload_calculator`, but not a user's own payload class.
    """
    try:
        workload = float(payload.count_workload())
    except Exception:
        log.exception("the workload cannot be worked out, so it counts as %g", _DEFAULT_WORKLOAD)
        return _DEFAULT_WORKLOAD
    return workload if 0 <= workload < math.inf else _DEFAULT_WORKLOAD
