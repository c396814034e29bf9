"""Running the file's callbacks when the proxy or the bencher asks. All share the file's loop."""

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
class _Job:
    handler: Any
    payload: Any
    begun: asyncio.Event


class Callbacks:
    def __init__(self) -> None:
        self._backend: Any = None
        self._handlers: list[Any] = []
        self._held: dict[str, _Job] = {}

    def application(self, backend: Any, handlers: list[Any]) -> web.Application:
        self._backend, self._handlers = backend, handlers
        calls = web.Application(client_max_size=0)
        for number in range(len(handlers)):
            calls.router.add_post(f"/parsed/{number}", self._parse)
            calls.router.add_post(f"/relayed/{number}", self._hold)
        calls.router.add_post("/sample", self._sample)
        calls.router.add_post("/alive", self._alive)
        return calls

    async def _alive(self, _: web.Request) -> web.Response:
        """Answers unless a callback holds the loop."""
        return web.Response()

    async def _parse(self, request: web.Request) -> web.Response:
        """From a client's payload to the engine's, which the proxy sends itself."""
        given = await _json(request)
        try:
            payload = self._handler(request).payload_cls().from_json_msg(given)
        except Exception as error:
            raise _as_answer(error, "payload") from None
        headers = {_WORKLOAD_HEADER: str(_workload(payload))}
        return web.Response(
            body=json.dumps(payload.generate_payload_json()).encode(), headers=headers
        )

    async def _hold(self, request: web.Request) -> web.StreamResponse:
        """Parses and weighs a request, and keeps it until it is answered or the proxy hangs up."""
        handler, envelope = self._handler(request), await _json(request)
        # The proxy has verified the ticket. Under UNSECURED, or in a session, it may be partial.
        ticket = dict.fromkeys(("cost", "endpoint", "reqnum", "request_idx", "signature", "url"))
        envelope["auth_data"] = ticket | (envelope.get("auth_data") or {})
        try:
            payload = handler.get_data_from_request(envelope)[1]
        except Exception as error:
            raise _as_answer(error, "") from None
        name, job = secrets.token_hex(), _Job(handler, payload, asyncio.Event())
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
        """The client's own request, now that it is its turn."""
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
            await reply.prepare(request)  # its body may still be read from the engine's
            await reply.write_eof()
        return reply

    async def _sample(self, _: web.Request) -> web.Response:
        """One benchmark request, without the parser and the response generator."""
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
                    said = body[:_SHOWN_CHARACTERS].decode(errors="replace")
                    failure = f"{handler.endpoint} answered {reply.status}: {said}"
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        return web.json_response({"workload": workload, "failure": failure})

    def _handler(self, request: web.Request) -> Any:
        return self._handlers[int(request.path.rpartition("/")[2])]

    async def _call_engine(self, handler: Any, payload: Any) -> Any:
        """The package's own call, which knows how each version encodes a form."""
        return await self._backend._Backend__call_api(handler=handler, payload=payload)


async def _call_remote(handler: Any, payload: Any) -> Any:
    return await handler.call_remote_dispatch_function(params=payload.generate_payload_json())


async def _json(request: web.Request) -> Any:
    try:
        return json.loads(await request.read())
    except (ValueError, RecursionError):
        raise web.HTTPUnprocessableEntity(text='{"payload": "it cannot be read"}') from None


def _as_answer(error: Exception, key: str) -> web.HTTPException:
    """422 for the package's JsonDataException, with the body that the package would give."""
    if not any(kind.__name__ == "JsonDataException" for kind in type(error).__mro__):
        log.error("a callback has failed", exc_info=error)
        return web.HTTPInternalServerError()
    message: Any = getattr(error, "message", "")
    said = message if isinstance(message, dict) and not key else {key or "payload": message}
    return web.HTTPUnprocessableEntity(text=json.dumps(said, default=str))


def _workload(payload: Any) -> float:
    """Older versions of the package, and payload classes, do not guard their calculators."""
    try:
        workload = float(payload.count_workload())
    except Exception:
        log.exception("the workload cannot be worked out, so it counts as %g", _DEFAULT_WORKLOAD)
        return _DEFAULT_WORKLOAD
    return workload if 0 <= workload < math.inf else _DEFAULT_WORKLOAD
