"""These records are stored, so a new field needs a default. Times are epoch seconds."""

import time
from typing import Any, Literal

from msgspec import Struct, field

from workergate.bus.events import Opened
from workergate.runtime.reply_headers import Headers

FinalState = Literal["succeeded", "failed", "cancelled"]

STATES = ("queued", "running", "succeeded", "failed", "cancelled")

BATCH_LANE = "batch "  # this begins the group in the name of a lane of lines

_MAX_ERROR_CHARS = 500


class StoredReply(Struct, frozen=True):
    """This is the head of the engine's reply. The body is a blob."""

    status: int
    headers: Headers
    size: int

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")


class End(Struct, frozen=True, omit_defaults=True):
    state: FinalState
    at: float
    error: str | None = None
    reply: StoredReply | None = None


class File(Struct):
    """The file's content is its job's result."""

    name: str
    purpose: str


class Line(Struct):
    """A line's payload is not in a record of its own, but in a part of its batch's input."""

    batch: str
    number: int  # from 0, in the order of the parts
    custom_id: str
    target: int
    part: str  # the blob
    offset: int
    size: int


class Target(Struct):
    """A batch has one of these for each route and model that its lines name."""

    route: str
    model: str
    group: str
    left: int  # the lines that are not in the output yet


class Problem(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Tokens(Struct):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class Batch(Struct, kw_only=True, omit_defaults=True):
    """This is what any router may need to know of a batch. Its keeper knows its `Progress` too."""

    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_lasts_s: float
    status: str = "validating"
    reached_at: dict[str, float] = {}  # by status
    problems: list[Problem] = []
    targets: list[Target] = []
    total: int = 0
    completed: int = 0
    failed: int = 0
    running: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    expected_end_at: float | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None


class Job(Struct, kw_only=True, omit_defaults=True):
    """Each field is a field of the job's hash in Redis, where `store.lua` changes them."""

    id: str
    token: str
    route: str
    created_at: float
    deadline_at: float
    size: int = 0  # of its payload and, while it runs, its result so far; then of its result
    team: str = ""
    model: str = ""
    group: str = ""
    key: str = ""
    contents: str = ""
    entry: Opened | None = None
    attempts: int = 0  # how often it may be started. 0 leaves that to its first start

    state: str = "queued"
    claim: str = ""  # new for each run, so that an earlier run can change nothing
    starts: int = 0
    refusals: int = 0  # by the engine
    started_at: float | None = None
    worker: int | None = None
    events: int = 0
    end: End | None = None
    expires_at: float | None = None  # None also while an undelivered result is kept
    is_closed: bool = False  # its end is in its record, and the front knows of it
    is_deleted: bool = False

    # The Batch API keeps each of its objects as a job with one of these. That gives them their
    # room, expiry and recovery. A `scope` lists them apart from the team's own jobs.
    scope: str = ""
    file: File | None = None
    batch: Batch | None = None  # its state is "open" until it ends
    line: Line | None = None
    is_due: bool = False  # a line that its batch's deadline needs now has a lane apart
    cancelled_at: float | None = None  # a batch's

    @property
    def lane(self) -> str:
        kind = (BATCH_LANE if self.line else "") + ("due " if self.is_due else "")
        return f"{self.team}\n{self.model}\n{kind}{self.group}"

    def summary(self) -> dict[str, Any]:
        """Return the fields that a client's calls and the webhook have in common."""
        end = self.end
        return {
            "id": self.id,
            "state": self.state,
            "error": end and end.error,
            "created_at": self.created_at,
            "started_at": self.started_at,
            "ended_at": end and end.at,
        }


def failure(error: str, reply: StoredReply | None = None) -> End:
    return End("failed", time.time(), error[:_MAX_ERROR_CHARS], reply)
