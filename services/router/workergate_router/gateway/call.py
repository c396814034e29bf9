"""A client's request, as far as the gateway reads it."""

import re

import msgspec

from workergate.payloads.bounded_json import Json, decode_value, split_object
from workergate.runtime.files import Pieces
from workergate.vast.additions import OfferedRoute
from workergate_router.fleet.worker import Worker
from workergate_router.inbound import RefusalError
from workergate_router.keys.file import Key

_DEFAULT_COST = 500.0
_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_is_token_limit = re.compile(rb"[1-9]\d{0,8}").fullmatch
_TRUE = msgspec.Raw(b"true")
_LONGEST_NAME_BYTES = 2048


class Call:
    __slots__ = (
        *("body", "cost", "deadline", "fields", "follows", "holder_id", "is_reported", "key"),
        *("marks", "model", "name", "passed_over", "path", "refusal", "refused_by", "request_idx"),
        *("sent_to", "target", "token_limit", "worker"),
    )

    def __init__(self, path: str, body: Json, key: Key, request_idx: int, deadline: float) -> None:
        # This also proves that it is one JSON object, and cannot break out of the envelope.
        self.fields = fields = fields_of(body)
        self.name = text_of(fields.get("model"))
        self.follows = text_of(fields.get("previous_response_id"))
        self.path, self.body, self.key = path, body, key
        self.target = path  # where it is sent on the worker
        self.request_idx = request_idx  # rises, so it is also the place in the line
        self.deadline = deadline
        self.token_limit: float | None = None
        for name in _TOKEN_LIMITS:
            if name in fields and _is_token_limit(fields[name]):
                self.token_limit = float(bytes(fields[name]))
                break
        self.cost = self.token_limit or _DEFAULT_COST  # what the worker is charged until it reports
        self.model = ""  # as the fleet names it
        self.marks: list[int] | None = None  # of its prompt; see `affinity`
        self.worker: Worker | None = None  # the one that is charged for it now
        self.holder_id: int | None = None  # of the one that must get it
        self.passed_over: tuple[int, ...] = ()  # those that take requests, but not this one
        self.sent_to: int | None = None  # the one that has it, or may have
        self.is_reported = False  # as refused, by the worker that had its last try
        self.refused_by: list[int] = []
        self.refusal: tuple[int, str] | None = None  # its last one

    @property
    def streams(self) -> bool:
        return self.fields.get("stream") == _TRUE

    def prompt(self, route: OfferedRoute) -> list[msgspec.Raw]:
        """A profile names the conversation first, and a model reads it last."""
        return [self.fields[name] for name in reversed(route.prompt) if name in self.fields]

    def envelope(self, ticket: object, route: OfferedRoute) -> Pieces:
        """In pieces, so that the body is not copied."""
        return self._inside(
            b'{"auth_data":%b,"payload":' % msgspec.json.encode(ticket), b"}", route
        )

    def _inside(self, start: bytes, end: bytes, route: OfferedRoute) -> Pieces:
        if route.unwrap != "never" and "input" in self.fields:
            first = memoryview(self.fields["input"])[0]
            # The worker would take it for the whole payload, so give it one more to take off.
            if first == ord("{") if route.unwrap == "object" else first != ord("n"):
                start, end = start + b'{"input":', b"}" + end
        return start, memoryview(self.body), end


def fields_of(body: Json) -> dict[str, msgspec.Raw]:
    try:
        return split_object(body)
    except (ValueError, RecursionError) as error:
        raise _not_as_expected(error) from None


def text_of(raw: msgspec.Raw | None, longest_bytes: float = _LONGEST_NAME_BYTES) -> str | None:
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    try:
        return "(too long)" if len(raw) > longest_bytes else decode_value(raw) or None
    except ValueError as error:
        raise _not_as_expected(error) from None


def _not_as_expected(error: Exception) -> RefusalError:
    return RefusalError(400, f"the body is not the JSON object expected: {error}")
