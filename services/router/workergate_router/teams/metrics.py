"""These are the gateway's metrics for Prometheus. Unlike usage, they start from zero at each start.

No label is a client's text: models and routes come from the workers, and key names from the file.
"""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from workergate.payloads.reply_stats import Counts
from workergate_router.teams.counters import Counter, Histogram

_PREFIX = "workergate_gateway_"
_LABELS = ("model", "key")


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Metrics:
    def __init__(
        self, gauges: dict[str, tuple[str, Callable[[], float]]], scaling: Collector
    ) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(scaling)
        for name, (meaning, read) in gauges.items():
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)
        self._requests = Counter(
            _PREFIX + "requests",
            "Requests that have ended. Status 499: the client left; 502: the worker broke off",
            (*_LABELS, "route", "status"),
        )
        self._tokens = Counter(
            _PREFIX + "tokens",
            "Tokens of requests and jobs. The cached ones are part of the prompt",
            (*_LABELS, "kind", "source"),
        )
        self._moves = Counter(
            _PREFIX + "moves", "Requests and streams that were sent on after a loss", _LABELS
        )
        self._first_byte = Histogram(
            _PREFIX + "first_byte_seconds", "Until a successful reply's first byte", _LABELS
        )
        self._duration = Histogram(
            _PREFIX + "request_seconds", "Until a successful reply's last byte", _LABELS
        )
        self._by_team = self._requests, self._tokens, self._moves, self._first_byte, self._duration
        for metric in self._by_team:
            registry.register(metric)

    def render(self, team: str | None) -> bytes:
        """Render all metrics, or one team's own."""
        if team is None:
            return generate_latest(self._registry)
        families = [family for metric in self._by_team for family in metric.collect(team)]
        return generate_latest(_Collected(families))

    def record_request(self, model: str, key: str, route: str, status: int) -> None:
        self._requests.values[model, key, route, status] += 1

    def record_move(self, model: str, key: str) -> None:
        self._moves.values[model, key] += 1

    def record_times(self, model: str, key: str, first_byte_s: float, whole_s: float) -> None:
        self._first_byte.observe((model, key), first_byte_s)
        self._duration.observe((model, key), whole_s)

    def record_tokens(self, model: str, key: str, counts: Counts) -> None:
        tokens = self._tokens.values
        if counts.prompt:
            source = "estimate" if counts.prompt_is_estimate else "engine"
            tokens[model, key, "prompt", source] += round(counts.prompt)
        if counts.cached:
            tokens[model, key, "cached", "engine"] += counts.cached
        if counts.answer:
            source = "estimate" if counts.answer_is_estimate else "engine"
            tokens[model, key, "answer", source] += round(counts.answer)
