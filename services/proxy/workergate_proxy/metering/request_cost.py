"""A request's cost is estimated at admission, and corrected while its reply passes."""

from workergate.bus.events import Opened
from workergate.payloads.reply_stats import ReplyStats
from workergate.payloads.request_size import Size
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.metering.learned import RequestKind


class RequestCost(ReplyStats, gc=False):
    """This holds a request's current estimate, beside the counts of its reply so far."""

    route: LoadedRoute
    workload: float  # of the prompt and the answer together
    prefill: float  # the cost of the prompt
    decode: float  # the cost of the answer, which is also its workload
    max_decode: float  # the most that the request's token limit allows
    size: Size | None = None  # None if the route is not metered in tokens
    kind: RequestKind = ("", None)  # requests of one kind predict each other's answers
    # This is kept only if settling needs it, because it holds the request's body.
    engine_request: EngineRequest | None = None
    entry: Opened | None = None
    admitted_at: float = 0.0
    due_at: float = 0.0  # when its first token is expected; set only under a latency target
    priced_s: float | None = None  # its price in a full engine's time, once it has ended

    # `EngineClock` keeps the rest.
    is_sent: bool = False
    is_stopped: bool = False
    slots: int = 0  # how many of the engine's slots it holds now
    # While it runs, the next two are negative offsets, to which the clock adds its running totals.
    # They are real amounts only once it has stopped.
    share_s: float = 0.0  # its share of the engine's time
    benchmark_tokens: float = 0.0  # what it could decode in that time, at the benchmark's speed
