"""One request, from its estimate to its settlement. Amounts are in the score's unit."""

from collections.abc import Hashable

from workergate.bus.events import Opened
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.profiles.tokens import Size
from workergate_proxy.engine.exchange import Tally


class Tab(Tally, gc=False):
    route: LoadedRoute
    workload: float  # the sum of the next two
    reading: float  # the work of its prompt
    writing: float  # all the rest, as far as it is foreseen now
    most_writing: float
    size: Size | None = None  # None: it is not weighed in tokens
    prompt_tokens: float = 0.0  # as guessed
    kind: Hashable = None  # of the requests whose answers foretell its own
    # Only where settling needs it: a tab outlasts its exchange, and this holds the body.
    request: EngineRequest | None = None
    entry: Opened | None = None
    admitted_at: float = 0.0
    # The engine's clock when it was sent there, and how far that moved until the engine let go.
    began_at_share_s: float | None = None
    share_s: float | None = None
    reading_share_s: float = 0.0  # how far its clock for prompts moved
    due_at: float = 0.0  # under a latency target, when its first token was foreseen
