"""This module applies a profile's route and its hooks to a request and its reply.

`LoadedRoute.prepare` turns each client's payload into the engine's request. It unwraps `input`,
adds the model's name, calls the parse hook, makes a form if the route has `files`, and computes the
workload of the result.
"""

import asyncio
import random
import re
import zlib
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from workergate.errors import PayloadError, SetupError
from workergate.hooks import EngineCall, Form, Payload, Reply, Sample, as_payload, encode_json
from workergate.payloads.bounded_json import decode_value
from workergate.payloads.payload import first_number
from workergate.payloads.request_size import Size
from workergate.payloads.stream_usage import asking_for_usage
from workergate.profiles.forms import as_form, files_as_sent, spellings
from workergate.profiles.hook_loader import LoadedHook
from workergate.profiles.multipart import encode_form
from workergate.profiles.placeholders import fill_placeholders
from workergate.profiles.sample_files import with_contents
from workergate.profiles.schema import FirstOf, Profile
from workergate.profiles.tokens import TokenFields
from workergate.runtime.files import Pieces
from workergate.settings import Settings

MAX_WORKLOAD = 1e7
FALLBACK_WORKLOAD = 100.0  # As on Vast, this replaces a workload that is negative or NaN.

_JSON = "application/json"
_NULL = msgspec.Raw(b"null")
_TRUE = msgspec.Raw(b"true")
_NO_MODEL = (_NULL, msgspec.Raw(b'""'))
_LARGE_BYTES = 65_536
_REPEATED_CALL_PAUSE_S = 0.25
_INPUT_FIRST = re.compile(rb'\{[ \t\r\n]*"input"[ \t\r\n]*:[ \t\r\n]*(?=\{)')

InThread = Callable[[Callable[[], Reply]], Awaitable[Reply]]
CallEngine = Callable[[EngineCall], Awaitable[Reply]]


class EngineRequest(msgspec.Struct, gc=False):
    body: Pieces
    content_type: str
    workload: float
    payload: Any  # This is what the parse hook returned. The later hooks are given it.
    # These two say how much memory the request holds: whether it still refers to the client's body,
    # and how many bytes it has copied.
    refers_to_client_body: bool = True
    copied_bytes: int = 0
    # These two are set only in the measured workload mode, if the route has `tokens` or `likeness`.
    size: Size | None = None
    # This checksum is equal for requests that should take the same work, so they share an estimate.
    likeness: int | None = None


class LoadedRoute:
    def __init__(self, path: str, profile: Profile, settings: Settings) -> None:
        def load(hook: object, arguments: str, may_wait: bool = False) -> LoadedHook | None:
            if isinstance(hook, str):
                return LoadedHook(hook, arguments, profile, settings, may_wait)
            return None

        self.path = path
        self.spec = route = profile.routes[path]
        self.engine_path = route.engine_path or path
        own_limit = route.max_queue_time
        self.max_queue_time = profile.max_queue_time if own_limit is None else own_limit
        self.rewrites_replies = route.response is not None
        # The proxy may replace this with the name that the engine reports.
        self.model = settings.model_name
        self.parses_in_thread = route.parse_in_thread or bool(route.files)
        self._file_readers = dict.fromkeys(spellings(route.files), files_as_sent)
        self._places = profile.places
        self._parse = load(route.parse, "payload", may_wait=True)
        self._workload = load(route.workload, "payload", may_wait=True)
        self._likeness = load(route.likeness, "payload")
        self._response = load(route.response, "reply, payload", may_wait=True)
        self.has_only_sync_hooks = not any(h and h.is_async for h in (self._parse, self._workload))
        self._cancel = load(route.cancel, "payload")
        self._progress = load(route.progress, "payload")
        self._sample = load(route.benchmark and route.benchmark.payload, "sample")
        self._vary = load(route.benchmark and route.benchmark.vary, "payload")
        self._delivered = load(route.delivered, "body, payload")
        self._sample_delivered = (
            load(route.benchmark and route.benchmark.delivered, "body, payload") or self._delivered
        )
        self.tokens = TokenFields(route) if route.tokens else None
        self.set_workload_mode(settings.workload_mode)

    def set_workload_mode(self, mode: str) -> None:
        """Set the workload mode that is in effect, for this route and its workload hook.

        It is `requested`, whatever WORKLOAD_MODE says, while the score has no measured costs.
        """
        self._is_measured = mode == "measured"
        if self._workload and self._workload.settings.workload_mode != mode:
            self._workload.settings = replace(self._workload.settings, workload_mode=mode)

    def prepare(self, raw: msgspec.Raw) -> EngineRequest:
        """Return the engine's request for a client's payload, or raise PayloadError.

        Call this only if `has_only_sync_hooks` is true. The body is a view of `raw` unless the
        profile rewrites it.
        """
        given, original = self._unwrap_and_add_model(raw)
        parsed = self._parse(given, read=_with_body) if self._parse else _with_body(given)
        parsed = self._with_files(parsed)
        by_hook = self._workload(parsed[0], read=_as_workload) if self._workload else None
        return self._build_request(original, *parsed, by_hook)

    async def prepare_async(self, raw: msgspec.Raw) -> EngineRequest:
        """Do the same as `prepare`, but also for a route with async hooks."""
        given, original = self._unwrap_and_add_model(raw)
        parse, workload = self._parse, self._workload
        parsed = await parse.awaited(given, read=_with_body) if parse else _with_body(given)
        parsed = self._with_files(parsed)
        by_hook = await workload.awaited(parsed[0], read=_as_workload) if workload else None
        return self._build_request(original, *parsed, by_hook)

    def _unwrap_and_add_model(self, raw: msgspec.Raw) -> tuple[Payload, object]:
        """Return the payload for the parse hook, and its bytes from before the model was added."""
        payload = _unwrap(raw, self.spec.unwrap)
        if self.spec.needs_model and self.model and payload.fields.get("model", _NULL) in _NO_MODEL:
            return payload.with_fields(model=self.model), payload.raw
        return payload, payload.raw

    def _with_files(self, parsed: tuple[Any, Pieces, str]) -> tuple[Any, Pieces, str]:
        """Turn the JSON body of a route that has `files` into a form."""
        if not self._file_readers or isinstance(parsed[0], Form):
            return parsed
        return _with_body(as_form(as_payload(parsed[0]), self._file_readers))

    def _build_request(
        self,
        original: object,
        payload: Any,
        body: Pieces,
        content_type: str,
        workload: float | None,
    ) -> EngineRequest:
        formula, asked, fields = self.spec.workload, None, None
        if isinstance(formula, FirstOf):
            asked = first_number(fields := as_payload(payload).fields, formula.first_of)
            workload = min(formula.default if asked is None else asked, MAX_WORKLOAD)
        elif workload is None:
            workload = _as_workload(formula)
        request = EngineRequest(body, content_type, workload, payload)
        if self._is_measured:
            if self.tokens:
                request.size = self.tokens.size_of(
                    as_payload(payload).fields if fields is None else fields, asked
                )
            if self._likeness:
                request.likeness = self._likeness(payload, read=_as_likeness)
        if isinstance(payload, Payload):
            request.copied_bytes = 0 if payload.raw is original else len(payload.raw)
        elif (
            self._response
            or self._cancel
            or self._progress
            or self._sample_delivered
            or not isinstance(payload, Form)
        ):
            # The request keeps both the hook's result and its encoded form.
            request.copied_bytes = 2 * sum(map(len, body))
        else:  # No hook will read the form again, so only the encoded body is kept.
            request.payload, request.refers_to_client_body = None, False
            request.copied_bytes = sum(map(len, body))
        return request

    def size_of(self, request: EngineRequest) -> Size | None:
        """Return a request's size in any workload mode, or None if the route has no `tokens`."""
        if request.size or not self.tokens or not isinstance(request.payload, Mapping):
            return request.size
        with suppress(PayloadError):
            fields = as_payload(request.payload).fields
            return self.tokens.size_of(fields, first_number(fields, self.tokens.limit))
        return None

    def body_asking_for_usage(self, request: EngineRequest) -> Pieces | None:
        """Return a body that makes the engine state a stream's usage, or None if it needs none."""
        if self.spec.tokens and self.spec.tokens.stream_usage and request.content_type == _JSON:
            with suppress(PayloadError):
                payload = as_payload(request.payload)
                return asking_for_usage(memoryview(payload.raw), payload.fields)
        return None

    async def rewrite_reply(
        self, reply: Reply, request: EngineRequest, in_thread: InThread
    ) -> Reply:
        """Return the reply as the response hook rewrites it, or raise PayloadError.

        A hook that is not async may block, so it runs in a thread.
        """
        if (hook := self._response) is None:
            return reply
        if hook.is_async:
            return await hook.awaited(reply, request.payload, read=_as_reply)
        return await in_thread(lambda: hook(reply, request.payload, read=_as_reply))

    def stops_on_disconnect(self, request: EngineRequest) -> bool:
        """Return whether closing the connection makes the engine stop work on this request."""
        if self.spec.stops_on_disconnect != "streaming":
            return self.spec.stops_on_disconnect == "always"
        if isinstance(request.payload, Payload):
            return request.payload.fields.get("stream") == _TRUE
        return isinstance(request.payload, Mapping) and request.payload.get("stream") is True

    async def cancel(self, request: EngineRequest, ask: CallEngine) -> None:
        """Run the cancel hook, and send its engine calls through `ask`. May raise PayloadError."""
        if hook := self._cancel:
            await _make_calls(hook, hook(request.payload, read=_as_calls), ask)

    async def progress(self, request: EngineRequest, ask: CallEngine) -> dict[str, Any] | None:
        """Return the progress hook's result, and send its engine calls through `ask`.

        Raise PayloadError if the hook fails.
        """
        if (hook := self._progress) is None:
            return None
        found = hook(request.payload, read=lambda result: result)
        if isinstance(found, Generator):
            found = await _make_calls(hook, found, ask)
        return None if found is None else hook.guarded(lambda: found, read=_as_plain_mapping)

    def sample_payload(self, sample: Sample) -> Mapping[str, Any]:
        """Return a new benchmark payload, as a client would send it, or raise SetupError."""
        if self.spec.benchmark is None:
            raise SetupError(f"the route {self.path} has no benchmark.payload in the profile")
        try:
            if self._sample:
                return self._sample(sample, read=_as_plain_mapping)
            payload = self.spec.benchmark.payload
            if self._vary and not sample.dry_run:
                payload = self._vary(payload, read=_as_plain_mapping)
            return with_contents(fill_placeholders(payload, sample, self._places), self.spec.files)
        except PayloadError as error:
            raise SetupError(f"no benchmark payload for {self.path}: {error}") from None

    def delivered(self, request: EngineRequest, reply_body: bytes) -> float | None:
        """Return the workload that the `delivered` hook finds in a client's whole reply.

        Return None if there is no hook or no valid number. Raise PayloadError if the hook fails.
        """

        def read(found: Any) -> float | None:
            return None if found is None or not 0 <= found <= MAX_WORKLOAD else _as_workload(found)

        return self._delivered(reply_body, request.payload, read=read) if self._delivered else None

    def benchmark_workload(self, request: EngineRequest, reply_body: bytes) -> float:
        """Return the workload that a benchmark's 2xx reply delivered.

        This is less than the request's workload if the engine stopped early. Raise PayloadError if
        the hook fails, or finds that the reply is a failure.
        """

        def read(found: Any) -> float:
            return request.workload if found is None else min(_as_workload(found), request.workload)

        hook = self._sample_delivered
        return hook(reply_body, request.payload, read=read) if hook else request.workload


def load_routes(profile: Profile, settings: Settings) -> dict[str, LoadedRoute]:
    """Return the profile's routes with their hooks loaded.

    Raise SetupError if a hook cannot be imported, or if no benchmark payload can be made.
    """
    routes = {path: LoadedRoute(path, profile, settings) for path in profile.routes}
    if profile.benchmark_route and profile.score is None:
        routes[profile.benchmark_route].sample_payload(Sample(random.Random(), dry_run=True))
    return routes


def load_ready_check(profile: Profile, settings: Settings) -> Callable[[bytes], bool] | None:
    """Return the check for a reply from `health.ready_check.route`. It may raise PayloadError."""
    if profile.health.ready_check is None:
        return None
    hook = LoadedHook(profile.health.ready_check.hook, "body", profile, settings)
    return lambda body: hook(body, read=bool)


def _unwrap(raw: msgspec.Raw, rule: str) -> Payload:
    if rule == "never":
        return Payload(raw)
    if len(raw) > _LARGE_BYTES and (start := _INPUT_FIRST.match(view := memoryview(raw))):
        # If `input` is the only field, this saves a scan. If not, the slice fails to parse.
        with suppress(PayloadError):
            return Payload(view[start.end() : -1])
    payload = Payload(raw)
    inner = payload.fields.get("input")
    if inner is None or inner == _NULL or (rule == "object" and memoryview(inner)[0] != ord("{")):
        return payload
    return Payload(inner, "input")


def _with_body(parsed: Any) -> tuple[Any, Pieces, str]:
    if isinstance(parsed, Payload):
        return parsed, (memoryview(parsed.raw),), _JSON
    if isinstance(parsed, Form):
        return parsed, *encode_form(parsed)
    if isinstance(parsed, Mapping):
        return parsed, (encode_json(parsed),), _JSON
    raise TypeError("it must return a mapping or a Form")


def _as_workload(number: Any) -> float:
    if isinstance(number, bool) or not hasattr(number, "__float__"):
        raise TypeError("it must return a number")
    return float(min(number, MAX_WORKLOAD)) if number >= 0 else FALLBACK_WORKLOAD


def _as_likeness(likeness: Any) -> int | None:
    """Return a checksum of the likeness hook's result.

    The result may be as large as the payload, and `hash` would change with each restart.
    """
    if likeness is None:
        return None
    fallback = hash(likeness)
    with suppress(TypeError, ValueError, OverflowError):
        return zlib.crc32(msgspec.msgpack.encode(likeness, order="deterministic"))
    return fallback


def _as_reply(reply: Any) -> Reply:
    if not isinstance(reply, Reply) or not isinstance(reply.body, bytes):
        raise TypeError("it must return a Reply whose body is bytes")
    if reply.status not in range(200, 600) or not re.fullmatch(r"[ -~]*", reply.content_type):
        raise TypeError("a Reply needs a status from 200 to 599, and a content type on one line")
    return reply


def _as_calls(result: Any) -> Generator[Any, Any, None]:
    return result if isinstance(result, Generator) else (call for call in [_as_call(result)])


async def _make_calls(hook: LoadedHook, calls: Generator[Any, Any, Any], ask: CallEngine) -> Any:
    """Send each engine call that the generator yields, and return the generator's result."""
    previous = reply = returned = None

    def resume() -> Any:
        nonlocal returned
        try:
            return calls.send(reply)
        except StopIteration as end:
            returned = end.value
        return None

    while call := hook.guarded(resume, read=_as_call):
        if call == previous:
            await asyncio.sleep(_REPEATED_CALL_PAUSE_S)
        previous, reply = call, await ask(call)
    return returned


def _as_call(call: Any) -> EngineCall | None:
    if call is None:
        return None
    if not isinstance(call, EngineCall) or not re.fullmatch(r"/[!-~]*", call.path):
        raise TypeError("it must return None, or an EngineCall whose path starts with /")
    if call.method not in ("GET", "POST", "PUT", "PATCH", "DELETE"):
        raise TypeError("an EngineCall's method must be GET, POST, PUT, PATCH or DELETE")
    return EngineCall(call.path, decode_value(encode_json(call.json)), call.method)


def _as_plain_mapping(payload: Any) -> dict[str, Any]:
    if not isinstance(payload, Mapping):
        raise TypeError("it must return a mapping")
    return msgspec.json.decode(encode_json(payload), type=dict)
