"""The link is a front's side of the job service. It starts the service when that is first needed.

The service ends with its front, so a front's restart always restarts both.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from workergate.http.context import RequestContext
from workergate.http.dispatch import Dispatcher, ErrorRenderer
from workergate.http.errors import DO_NOT_REPEAT, Cause, HttpError
from workergate.http.listener import Listeners
from workergate.jobs.messages import (
    CALLER_HEADER,
    DESTINATION_PATH,
    HEAD_BYTES_HEADER,
    MOST_HEADER_BYTES,
    OWN_ERROR_HEADER,
    RUN_HEADER,
    Admission,
    Caller,
    Credentials,
    Destination,
    NotStarted,
    Order,
    Report,
    Run,
    ServiceConfig,
    ServiceStatus,
    Start,
    Submission,
    decode_error,
    encode_error,
)
from workergate.jobs.process import job_service_process
from workergate.runtime.http_server import json_response
from workergate.runtime.logs import LogLimiter
from workergate.runtime.reply_headers import end_to_end
from workergate.runtime.service import run_until_first_ends
from workergate.runtime.sockets import private_socket
from workergate.settings import HttpLimits

log = logging.getLogger(__name__)

Answer = dict[str, Any]  # the JSON for the client
RunHandler = Callable[[Run, RequestContext], Awaitable[web.StreamResponse]]

_START_S = 15  # a call waits this long for a service that is starting
_CALL_S = 60
_POLL_S = 0.05
_WATCH_S = 0.25
_PIECE_BYTES = 2**18
_ABOUT_BODY = ("Content-Type", "Content-Encoding")
_AWAY = (aiohttp.ClientError, asyncio.TimeoutError)


class MayBeStoredError(HttpError):
    def __init__(self) -> None:
        message = "the job service broke off, and may have the job; a repeat with a `key` is safe"
        super().__init__(Cause.INTERNAL_ERROR, message, DO_NOT_REPEAT)


class JobLink:
    def __init__(
        self,
        config: ServiceConfig,
        serve_run: RunHandler,
        on_report: Callable[[Report], None] = lambda _: None,
        render_error: ErrorRenderer = lambda error, _: encode_error(error),
        admit_line: Callable[[Destination], Admission] | None = None,
    ) -> None:
        self.config = config
        self.status = ServiceStatus()
        self.is_wanted = False
        self.open_runs = 0
        self.downloads = 0
        self._serve_run = serve_run
        self._on_report = on_report
        self._render_error = render_error
        self._admit_line = admit_line
        self._wanted = asyncio.Event()
        self._http: aiohttp.ClientSession | None = None
        self._is_stopping = False
        self._problem = ""  # why the service cannot be started

    def want(self) -> None:
        self.is_wanted = True
        self._wanted.set()

    async def run(self) -> None:
        await self._wanted.wait()
        listeners, child = Listeners(HttpLimits()), job_service_process(self.config)
        dispatcher = Dispatcher("job's front", self._handle, self._render_error)
        await self._listen(listeners, dispatcher)

        async def keep_running() -> NoReturn:
            while True:
                child.keep_running()
                await asyncio.sleep(_WATCH_S)

        try:
            await run_until_first_ends(keep_running(), listeners.enforce_deadlines())
        finally:
            child.kill()
            listeners.stop_listening()
            if self._http:
                await self._http.close()

    async def check(self, order: Order) -> Answer | HttpError | None:
        """Return the job that the order's key names already, or else any refusal for lack of room.

        Raise HttpError if the order is wrong.
        """
        try:
            return await self.call("check", order) or None
        except HttpError as error:
            if error.cause in (Cause.MALFORMED, Cause.KEY_IN_USE):
                raise
            return error

    async def submit(self, order: Order, admission: Admission, payload: msgspec.Raw) -> Answer:
        """Store a job. After any HttpError but MayBeStoredError, it is certainly not stored."""
        head, view = msgspec.json.encode(Submission(order, admission)), memoryview(payload)

        async def pieces() -> AsyncIterator[bytes | memoryview]:
            yield head
            for start in range(0, len(view), _PIECE_BYTES):
                yield view[start : start + _PIECE_BYTES]

        body = pieces() if len(view) > _PIECE_BYTES else head + view
        headers = {HEAD_BYTES_HEADER: str(len(head))}
        try:
            async with self._post("submit", body, headers=headers) as reply:
                return await _read_answer(reply)
        except aiohttp.ClientConnectorError:
            raise self._away() from None
        except _AWAY:
            raise MayBeStoredError from None

    async def call(self, step: str, message: object) -> Answer:
        """Make a call that is safe to repeat, and return its answer or raise its HttpError."""
        try:
            async with await self._post_when_up(step, message) as reply:
                return await _read_answer(reply)
        except _AWAY:
            raise self._away() from None

    async def relay_result(self, credentials: Credentials, context: RequestContext) -> None:
        self.downloads += 1
        try:
            async with await self._post_when_up("result", credentials) as reply:
                await _relay(reply, context)
        finally:
            self.downloads -= 1

    async def relay_batch_call(
        self, caller: Caller, context: RequestContext, body: AsyncIterator[bytes]
    ) -> None:
        """Pass on a client's call to the Batch API, and its answer. Neither is held in memory."""
        await self.call("ping", None)  # the body can be sent only once
        request = context.request
        headers = {name: request.headers[name] for name in _ABOUT_BODY if name in request.headers}
        headers[CALLER_HEADER] = json.dumps(msgspec.to_builtins(caller))
        url = URL(f"http://jobs{request.rel_url}", encoded=True)
        method = "GET" if request.method == "HEAD" else request.method
        sent = body if method == "POST" else None
        try:
            async with self._session().request(method, url, data=sent, headers=headers) as reply:
                await _relay(reply, context)
        except _AWAY as error:
            if isinstance(error.__cause__, HttpError):  # from reading the body
                raise error.__cause__ from None
            if method == "POST":
                message = "the job service broke off; look at the list before you call again"
                raise HttpError(Cause.INTERNAL_ERROR, message, DO_NOT_REPEAT) from None
            raise self._away() from None

    async def start(self, start: Start) -> None:
        """Have the service record that a run starts. Raise HttpError if it must not."""
        if self._is_stopping or not await self.tell("start", start):
            raise HttpError(Cause.NOT_READY, "the job may not start now")

    async def stop_starting(self, timeout_s: float | None = None) -> None:
        """Let no more jobs start, even if the service is only just coming up."""
        self._is_stopping = True
        await self.tell("stop-claiming", timeout_s=timeout_s)

    async def take_back(self, not_started: NotStarted) -> None:
        await self.tell("not-started", not_started)

    async def tell(self, step: str, message: object = None, timeout_s: float | None = None) -> bool:
        """Make one call if the service is up, and return whether it has succeeded."""
        if self.is_wanted:
            with contextlib.suppress(*_AWAY):
                body = msgspec.json.encode(message)
                async with self._post(
                    step, body, timeout=aiohttp.ClientTimeout(timeout_s)
                ) as reply:
                    await reply.read()
                    return bool(reply.ok)
        return False

    async def _listen(self, listeners: Listeners, dispatcher: Dispatcher) -> None:
        log_limiter = LogLimiter(log)
        while True:
            try:
                listeners.listen_on(private_socket(self.config.front_socket), dispatcher)
            except OSError as error:
                self._problem = f"STATE_DIR cannot hold a socket: {error.strerror or error}"
                log_limiter.warn("socket", f"cannot start the job service: {self._problem}")
                await asyncio.sleep(1)
            else:
                self._problem = ""
                return

    async def _handle(self, context: RequestContext) -> web.StreamResponse:
        if run := context.request.headers.get(RUN_HEADER):
            self.open_runs += 1
            try:
                return await self._serve_run(msgspec.convert(json.loads(run), Run), context)
            finally:
                self.open_runs -= 1
        body = await context.request.content.read()
        if self._admit_line and context.request.path == DESTINATION_PATH:
            return json_response(self._admit_line(msgspec.json.decode(body, type=Destination)))
        report = msgspec.json.decode(body, type=Report)
        self.status = report.status or self.status
        self._on_report(report)
        return web.Response()

    async def _post_when_up(self, step: str, message: object) -> aiohttp.ClientResponse:
        self.want()
        body, deadline = msgspec.json.encode(message), time.monotonic() + _START_S
        while True:
            try:
                reply: aiohttp.ClientResponse = await self._post(step, body)
            except _AWAY:
                if self._problem or time.monotonic() > deadline:
                    raise self._away() from None
                await asyncio.sleep(_POLL_S)
            else:
                return reply

    def _post(self, step: str, body: object, **options: Any) -> Any:
        url = f"http://jobs/{step}"
        return self._session().post(url, data=body, allow_redirects=False, **options)

    def _session(self) -> aiohttp.ClientSession:
        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self.config.socket, limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=_CALL_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=MOST_HEADER_BYTES,
        )
        return self._http

    def _away(self) -> HttpError:
        why = self._problem or "it needs Redis and its storage, and the log says more"
        return HttpError(Cause.CANNOT_STORE, f"the job service does not answer: {why}")


async def _relay(reply: aiohttp.ClientResponse, context: RequestContext) -> None:
    await _raise_own_error(reply)
    await context.begin_stream(reply.status, end_to_end(reply.headers.items(), ""))
    try:
        async for piece in reply.content.iter_any():
            await context.response.write(piece)
        await context.end_stream()
    except (*_AWAY, OSError):
        context.break_stream()


async def _raise_own_error(reply: aiohttp.ClientResponse) -> None:
    if OWN_ERROR_HEADER in reply.headers:
        raise decode_error(reply.status, await reply.read())


async def _read_answer(reply: aiohttp.ClientResponse) -> Answer:
    await _raise_own_error(reply)
    reply.raise_for_status()
    return msgspec.json.decode(await reply.read(), type=Answer)
