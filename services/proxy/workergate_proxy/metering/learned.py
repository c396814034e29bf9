"""What the meter has learned from traffic is kept in a file, so that it survives a restart."""

import asyncio
import contextlib
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from workergate.bus.signals import Costs
from workergate.payloads.reply_stats import TokenRates
from workergate.runtime.files import replace_file
from workergate_proxy.metering.average import MovingAverage

_MOST_KINDS = 1000

# A route, and what tells its requests apart: the size of their limit, or their likeness.
RequestKind = tuple[str, int | None]
_Amount = Annotated[float, Meta(ge=0, le=1e30)]
_Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]


class Learned(Struct, kw_only=True):
    """This is stored as a MessagePack map: keep the stored names, and give new fields defaults."""

    costs: Costs  # the benchmark's, which all the rest refines
    speed: _Positive = 1.0  # the engine's speed, as a multiple of that in the benchmark
    # These are sums over recent requests. Their ratio turns the engine's speed into its score.
    recent_workload: _Amount
    recent_cost: _Positive
    tokens_per_byte: MovingAverage
    tokens_per_event: MovingAverage = field(default_factory=lambda: MovingAverage(1.0))
    answer_tokens: MovingAverage = field(default_factory=lambda: MovingAverage(0.0))
    # These are shares of a prompt's tokens: those not cached, and those that took prefill time.
    uncached_share: MovingAverage = field(
        name="read_share", default_factory=lambda: MovingAverage(1.0)
    )
    prefilled_share: MovingAverage = field(
        name="paid_share", default_factory=lambda: MovingAverage(1.0)
    )
    longest_prompt: _Amount = 0.0  # of the latest requests
    # Some engines always say that nothing was cached. So a 0 counts only soon after a hit.
    # This is for how many more requests.
    trust_zero_cached_for: int = field(name="believed_cache_counts", default=0)
    # For each kind: an answer's tokens or, without tokens, the real workload over the profile's.
    kinds: dict[RequestKind, MovingAverage] = {}

    @classmethod
    def from_benchmark(cls, costs: Costs, first_score: float) -> "Learned":
        """Start from a benchmark, whose score counts as one second of traffic."""
        return cls(
            costs=costs,
            recent_workload=first_score,
            recent_cost=costs.score,
            tokens_per_byte=MovingAverage(costs.tokens_per_byte),
        )

    @property
    def token_rates(self) -> TokenRates:
        return TokenRates(
            self.tokens_per_byte.value, self.tokens_per_event.value, self.answer_tokens.value
        )

    def add_to_kind(self, kind: RequestKind, sample: float) -> None:
        if (average := self.kinds.get(kind)) is None:
            if len(self.kinds) >= _MOST_KINDS:
                del self.kinds[next(iter(self.kinds))]
            average = self.kinds[kind] = MovingAverage(sample)
        average.add(sample)


class LearnedFile:
    """Losing this file only makes a few estimates worse, so no failure here is an error."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "estimates.v1"
        self._saved = b""
        self._saving: asyncio.Future[None] | None = None

    def load(self) -> Learned | None:
        with contextlib.suppress(OSError, ValueError):
            return msgspec.msgpack.decode(self._path.read_bytes(), type=Learned)
        return None

    def save_soon(self, learned: Learned | None) -> None:
        """Write in a thread, because the disk may be busy with a model's download."""
        is_free = self._saving is None or self._saving.done()
        if learned and is_free and (encoded := msgspec.msgpack.encode(learned)) != self._saved:
            self._saved = encoded
            self._saving = asyncio.get_running_loop().run_in_executor(None, self._write, encoded)

    def _write(self, encoded: bytes) -> None:
        with contextlib.suppress(OSError):
            replace_file(self._path, encoded, durable=False)
