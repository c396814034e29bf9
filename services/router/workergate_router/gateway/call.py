"""A client's request, as far as the gateway reads it."""

import re

import msgspec

from workergate.payloads.bounded_json import decode_value, split_object
from workergate.vast.additions import OfferedRoute
from workergate_router.fleet.worker import Worker
from workergate_router.inbound import RefusalError

_DEFAULT_COST = 500.0
_TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_is_token_limit = re.compile(rb"[1-9]\d{0,8}").fullmatch
_TRUE = msgspec.Raw(b"true")
_LONGEST_NAME_BYTES = 2048


class Call:
    __slots__ = (
        *("body", "cost", "deadline", "fields", "follows", "marks", "model", "name", "path"),
        *("refusal", "refused_by", "request_idx", "worker"),
    )

    def __init__(
        self, path: str, body: bytes | bytearray, request_idx: int, deadline: float
    ) -> None:
        try:
            # This also proves that it is one JSON object, and cannot break out of the envelope.
            self.fields = fields = split_object(body)
            self.name = _text(fields.get("model"))
            self.follows = _text(fields.get("previous_response_id"))
        except (ValueError, RecursionError) as error:
            raise RefusalError(400, f"the body is not the JSON object expected: {error}") from None
        self.path, self.body = path, body
        self.request_idx = request_idx  # rises, so it is also the place in the line
        self.deadline = deadline
        self.cost = _DEFAULT_COST  # what the worker is charged until it reports
        for name in _TOKEN_LIMITS:
            if name in fields and _is_token_limit(fields[name]):
                self.cost = float(bytes(fields[name]))
                break
        self.model = ""  # as the fleet names it
        self.marks: list[int] | None = None  # of its prompt; see `affinity`
        self.worker: Worker | None = None  # the one that is charged for it now
        self.refused_by: list[int] = []
        self.refusal: tuple[int, str] | None = None  # its last one

    @property
    def streams(self) -> bool:
        return self.fields.get("stream") == _TRUE

    def prompt(self, route: OfferedRoute) -> list[msgspec.Raw]:
        """A profile names the conversation first, and a model reads it last."""
        return [self.fields[name] for name in reversed(route.prompt) if name in self.fields]

    def envelope(self, ticket: object, route: OfferedRoute) -> tuple[bytes | memoryview, ...]:
        """In pieces, so that the body is not copied."""
        start, end = b'{"auth_data":%b,"payload":' % msgspec.json.encode(ticket), b"}"
        if route.unwrap != "never" and "input" in self.fields:
            first = memoryview(self.fields["input"])[0]
            # The worker would take it for the whole payload, so give it one more to take off.
            if first == ord("{") if route.unwrap == "object" else first != ord("n"):
                start, end = start + b'{"input":', b"}}"
        return start, memoryview(self.body), end


def _text(raw: msgspec.Raw | None) -> str | None:
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    return "(too long)" if len(raw) > _LONGEST_NAME_BYTES else decode_value(raw) or None
