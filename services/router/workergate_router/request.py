"""A `GatewayRequest` is a client's request after parsing. It is immutable: a retry is a copy."""

import msgspec
from msgspec import Struct

from workergate.payloads.bounded_json import Json
from workergate.payloads.payload import first_number
from workergate.vast.extensions import OfferedRoute, SpareTerms
from workergate_router.fleet.endpoint import Endpoint
from workergate_router.teams.key_file import Key
from workergate_router.teams.team import Team

MOST_MOVES = 2  # a request that kills engines must not take down the fleet

_TRUE = msgspec.Raw(b"true")


class _Tool(Struct):
    type: str = "function"


class Payload(Struct, frozen=True):
    """The payload is the JSON object for the engine. Only the values below are decoded."""

    body: Json
    fields: dict[str, msgspec.Raw]  # views of `body`
    model: str | None  # as the client wrote it
    previous_response_id: str | None

    @property
    def streams(self) -> bool:
        return self.fields.get("stream") == _TRUE

    def token_limit(self, route: OfferedRoute) -> float | None:
        return first_number(self.fields, route.limit) or None  # Ollama takes 0 to mean no limit

    @property
    def has_engines_tools(self) -> bool:
        """Return whether it names a tool that the engine would call itself, as with MCP."""
        try:
            tools = msgspec.json.decode(self.fields.get("tools", b"[]"), type=list[_Tool] | None)
        except (ValueError, RecursionError):
            return True
        return any(tool.type not in ("function", "custom", "namespace") for tool in tools or ())

    def prompt(self, route: OfferedRoute) -> list[msgspec.Raw]:
        """Return the prompt's fields in the order that a model reads them: conversation last."""
        return [self.fields[name] for name in reversed(route.prompt) if name in self.fields]


class RetryState(Struct, frozen=True):
    """The retry state is what a request has learned from its earlier attempts."""

    refused_by: tuple[int, ...] = ()  # a worker's id for each refusal or failed connection
    last_refusal: tuple[int, str] | None = None  # its status and message
    excluded: tuple[int, ...] = ()  # the workers that have declined it
    moves: int = 0  # how often it has been sent again after it may have started
    avoided: int | None = (
        None  # the worker that lost it last, which gets it only if no other has room
    )


class Overflow(Struct):
    """A request has this if Vast may serve it. All its attempts share the one object."""

    endpoint: Endpoint
    due_at: float | None = None  # when it stops waiting for the router's own workers alone
    request_idx: int = 0  # Vast's number for it, so that asking again is not more demand


class Backlog(Struct, eq=False):
    """This is what a router knows of one batch's lines for one model."""

    behind: int = 0  # so many more should have started by now, to meet the deadline
    # These sums over the latest lines give their mean cost. Stopped attempts count too.
    engine_s: float = 0
    served: float = 0


class Spare(Struct):
    """A batch's line has this, and so waits for spare time. All its attempts share the object."""

    backlog: Backlog
    is_due: bool = False
    has_ticket: bool = False  # its attempt has one from Vast, and so is load like any request


class GatewayRequest(Struct, frozen=True):
    key: Key
    team: Team
    path: str
    payload: Payload
    request_idx: int  # rises, so it also gives the order of a team's requests
    deadline: float  # when it stops waiting for a worker, unless it waits only for a slot
    pinned_worker_id: int | None = None  # the worker that has its previous response
    retries: RetryState = RetryState()
    overflow: Overflow | None = None
    max_moves: int = MOST_MOVES
    spare: Spare | None = None

    def spare_terms(self, route: OfferedRoute) -> SpareTerms:
        assert self.spare
        stoppable = route.stoppable and self.is_repeatable(route)
        return SpareTerms(stoppable=stoppable, due=self.spare.is_due, load=self.spare.has_ticket)

    def is_repeatable(self, route: OfferedRoute) -> bool:
        if not route.repeatable:
            return False
        return not (self.path == "/v1/responses" and self.payload.has_engines_tools)
