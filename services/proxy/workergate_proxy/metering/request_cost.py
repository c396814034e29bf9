"""One request, from its estimate to its settlement."""

from workergate.bus.events import Opened
from workergate.payloads.reply_stats import ReplyStats
from workergate.payloads.request_size import Size
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.metering.learned import RequestKind


class RequestCost(ReplyStats, gc=False):
    route: LoadedRoute
    # What is foreseen now. An answer's workload and its cost are the same number.
    workload: float  # of the prompt and of `writing`
    reading: float  # the cost of the prompt
    writing: float
    most_writing: float
    size: Size | None = None  # None: it is not weighed in tokens
    kind: RequestKind = ("", None)  # of the requests whose answers foretell its own
    # Only where settling needs it: a tab outlasts its exchange, and this holds the body.
    request: EngineRequest | None = None
    entry: Opened | None = None
    admitted_at: float = 0.0
    due_at: float = 0.0  # under a latency target, when its first token was foreseen
    # The rest is the clock's.
    is_sent: bool = False
    is_stopped: bool = False
    slots: int = 0  # that it holds now
    share_s: float = 0.0  # its share of the engine's time
    usual_tokens: float = 0.0  # what a request of the benchmark wrote in such a share
