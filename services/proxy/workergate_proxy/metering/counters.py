"""The engine's token counters correct the estimates for replies that have no counts."""

from msgspec import Struct

from workergate.bus.signals import TokenCounts
from workergate.payloads.reply_stats import Counts
from workergate.payloads.request_size import Size
from workergate_proxy.metering.average import MovingAverage
from workergate_proxy.metering.learned import Learned

_SETTLED_FOR_EACH_OPEN = 4  # the counters also hold what open requests have got so far
_MOST_TOKENS_AN_EVENT = 16


class _Settled(Struct):
    """This sums up the requests that were settled since one reading of the counters."""

    totals: TokenCounts
    open_then: int = 0
    requests: int = 0
    prompt_tokens: float = 0.0
    answer_tokens: float = 0.0
    # These are the parts of the two that were estimated.
    by_bytes: float = 0.0
    by_events: float = 0.0


class Counters:
    def __init__(self, learned: Learned) -> None:
        self._learned = learned
        self._latest = TokenCounts()
        self._settled = _Settled(self._latest)
        self._uncached_share: MovingAverage | None = None
        # The counters hold a prompt once for each of its answers, and the copies as cache hits.
        self._copies = MovingAverage(1.0)
        self._last_uncached_share = 1.0

    def uncached_tokens(self, prompt: float) -> tuple[float, float] | None:
        """Return a prompt's likely and least uncached tokens, or None before the first cache hit.

        One long prompt raises the average for a while, so the least follows the last reading.
        """
        if self._uncached_share is None:
            return None
        likely = prompt * min(self._uncached_share.value * self._copies.value, 1)
        return likely, min(prompt * self._last_uncached_share * self._copies.value, likely)

    def record_request(self, size: Size, counts: Counts, *, by_events: bool) -> None:
        settled, copies = self._settled, size.answers / size.prompts or 1
        settled.requests += 1
        settled.prompt_tokens += copies * counts.prompt
        settled.by_bytes += copies * counts.prompt * counts.prompt_is_estimate
        settled.answer_tokens += counts.answer
        settled.by_events += counts.answer * by_events
        if self._uncached_share and counts.prompt:
            self._copies.add(copies, counts.prompt)

    def on_token_counts(self, totals: TokenCounts, open_now: int) -> None:
        before, self._latest = self._latest, totals
        prompt, cached = _rise(before.prompt, totals.prompt), _rise(before.cached, totals.cached)
        if prompt and cached is not None and totals.cached:
            self._uncached_share = self._uncached_share or MovingAverage(1.0)
            self._last_uncached_share = max(1 - cached / prompt, 0)
            self._uncached_share.add(self._last_uncached_share, prompt)
        settled, learned = self._settled, self._learned
        if settled.requests >= max(_SETTLED_FOR_EACH_OPEN * max(settled.open_then, open_now), 1):
            prompt = _rise(settled.totals.prompt, totals.prompt)
            answer = _rise(settled.totals.answer, totals.answer)
            _correct(learned.tokens_per_byte, 1, settled.prompt_tokens, settled.by_bytes, prompt)
            most = _MOST_TOKENS_AN_EVENT
            _correct(
                learned.tokens_per_event, most, settled.answer_tokens, settled.by_events, answer
            )
        elif settled.requests or open_now:
            return
        self._settled = _Settled(totals, open_now)


def _correct(
    rate: MovingAverage, most: float, settled: float, estimated: float, counted: float | None
) -> None:
    """Learn the rate at which the settled tokens would have been the counted ones."""
    if counted and estimated > settled / 2 and (rest := counted - settled + estimated) > 0:
        rate.add(min(rate.value * rest / estimated, most), rest)


def _rise(before: float | None, now: float | None) -> float | None:
    """Return how much a counter has risen, or None across a restart of the engine."""
    return None if before is None or now is None or now < before else now - before
