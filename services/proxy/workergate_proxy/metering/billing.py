"""Billing counts what a team has used where the router's gateway cannot see it.

That is a request with a ticket from /route/, and any job. The gateway counts its own requests.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from workergate.bus.events import Bill, Outcome
from workergate.errors import PayloadError
from workergate.payloads.payload import Payload
from workergate.payloads.reply_stats import Counts, ReplyStats, TokenRates, stated_counts
from workergate.payloads.request_size import Size
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.concurrency import ConcurrencyEstimator
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.request_cost import RequestCost

_NOT_WORK = (Outcome.REJECTED, Outcome.CALLER_ERROR)


class Billing:
    def __init__(
        self,
        readiness: Readiness,
        meter: Meter,
        queues: Queues,
        concurrency: ConcurrencyEstimator,
        is_on_vast: Callable[[], bool],
    ) -> None:
        self.meter = meter
        self._readiness = readiness
        self._queues = queues
        self._concurrency = concurrency
        self._is_on_vast = is_on_vast

    def open(
        self, team: str, route: LoadedRoute, request: EngineRequest, cost: RequestCost | None
    ) -> "OpenBill | None":
        """Begin a request's bill, or return None if it has no team."""
        if not team or self._is_on_vast():  # Vast's signature would not cover a team
            return None
        engine = self._readiness.engine
        model = _model_of(request, engine.models if engine else ())
        context_length = engine.context_lengths.get(model, 0) if engine else 0
        return OpenBill(self, team, model, route, route.size_of(request), cost, context_length)

    def sharers(self) -> int:
        """Return among how many requests the time of a full engine is divided at present."""
        return max(self._queues.at_engine, self._concurrency.value(time.monotonic()) or 1)


class OpenBill:
    """This follows one request at the engine, whether or not the meter does."""

    def __init__(
        self,
        billing: Billing,
        team: str,
        model: str,
        route: LoadedRoute,
        size: Size | None,
        cost: RequestCost | None,
        context_length: int,
    ) -> None:
        self.reply_stats = cost or ReplyStats()
        self._billing = billing
        self._team = team
        self._model = model
        self._spec = route.spec.tokens
        self._size = size
        self._cost = cost
        self._context_length = context_length
        self._sharers = 0  # 0 until the request goes to the engine
        self._share_s = 0.0

    def start(self) -> None:
        self._sharers = self._billing.sharers()

    def stop(self, took_s: float) -> None:
        self._share_s = took_s / max(self._sharers, self._billing.sharers())

    def close(self, result: ExchangeResult) -> Bill | None:
        """Return the bill, or None if the request is free. The meter must price it first."""
        if not self._is_billed(result):
            return None
        priced_s = self._cost.priced_s if self._cost else None
        bill = Bill(self._team, self._model, self._share_s if priced_s is None else priced_s)
        # An engine that failed before its first token gives no ground for an estimate.
        failed_early = result.outcome is Outcome.ERROR and not self.reply_stats.events
        if counts := self._counts(may_estimate=not failed_early):
            bill.input_tokens, bill.output_tokens = round(counts.prompt), round(counts.answer)
            bill.cached_tokens = counts.cached or 0
        return bill

    def _is_billed(self, result: ExchangeResult) -> bool:
        cost = self._cost
        # As in the gateway, a reply with a status of 300 or more is free.
        has_failed = result.error is not None or result.engine_status >= 300
        if not self._sharers or has_failed or result.outcome in _NOT_WORK:
            return False
        # The meter knows whether a client left while its request was in the engine's own queue.
        if cost and result.outcome is Outcome.CANCELLED:
            return bool(cost.share_s or cost.events)
        return True

    def _counts(self, *, may_estimate: bool) -> Counts | None:
        stats, size, learned = self.reply_stats, self._size, self._billing.meter.learned
        # A route such as /tokenize may return counts of tokens that it never processed. So without
        # a prompt's size, only a `usage` object is trusted.
        if not (size and self._spec and may_estimate):
            return stated_counts(stats.usage_object())
        rates = learned.token_rates if learned else TokenRates()
        of_one, context = self._spec.usage_of_one, self._context_length
        return stats.billed_counts(
            stats.usage(), size, rates, counts_one_answer=of_one, context=context
        )


def _model_of(request: EngineRequest, models: tuple[str, ...]) -> str:
    """Return one of the engine's own names, because a client's text must not become a label."""
    payload, asked = request.payload, None
    if isinstance(payload, Payload):
        with suppress(PayloadError):
            asked = payload.value("model").short()
    elif isinstance(payload, Mapping):
        asked = payload.get("model")
    return next((name for name in models if name == asked), models[0] if models else "")
