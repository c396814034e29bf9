"""This module reads the engine's metrics for admission, the benchmark and `workergate doctor`.

A number that the engine did not give is None, never 0.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from workergate.bus.signals import TokenCounts
from workergate.profiles.schema import Metrics, Profile
from workergate.runtime.blocking_http import get, no_answer
from workergate.settings import Settings

# Series that differ only in these labels describe the same requests. Each shard of a model repeats
# its scheduler's numbers, and SGLang lists a total beside its split by priority.
_REPEATING_LABELS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "priority"})
_LIBRARY_PREFIXES = frozenset({"python", "process", "http", "go", "promhttp"})
_PREFIX = re.compile(r"^([a-zA-Z]+)[:_][\w:]+(?:\{| [-+\dN])", re.MULTILINE)


class MetricsError(Exception):
    """The metrics cannot be read. The message gives the cause and the fix."""


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    # The value means nothing, but it changes while the engine works.
    progress: float | None = None
    tokens: TokenCounts | None = None


def read_metrics(profile: Profile, settings: Settings, timeout_s: float = 3) -> Reading:
    """Fetch and parse the engine's metrics, or raise MetricsError. The call blocks."""
    names = profile.metrics
    if names is None or profile.engine_url is None:
        raise MetricsError(f"the {profile.name} profile names no metrics")
    url = profile.engine_url + names.route
    try:
        status, body = get(url, settings.engine_metrics_key, timeout_s)
    except OSError as error:
        raise MetricsError(no_answer(url, error)) from None
    if status != 200:
        raise MetricsError(f"{url} answers {status}{_advice(status, names, settings)}")
    try:
        return parse_metrics(body.decode(errors="replace"), names)
    except MetricsError as error:
        raise MetricsError(f"{url} {error}") from None


def parse_metrics(page: str, names: Metrics) -> Reading:
    if page.lstrip().startswith("{"):
        return _parse_queue_sizes(page, names)
    wanted = (*names.waiting, *names.running, *names.kv_usage, *names.progress)
    counted = (*names.prompt_tokens, *names.cached_tokens, *names.answer_tokens)
    # A page is mostly histograms, and parsing those several times a second is costly.
    lines = "\n".join(line for line in page.splitlines() if line.startswith(wanted + counted))
    series: dict[str, list[Sample]] = {}
    try:
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                if math.isfinite(sample.value):
                    series.setdefault(sample.name, []).append(sample)
    except (ValueError, IndexError):
        raise MetricsError("is not in Prometheus's text format") from None

    def newest(spellings: Iterable[str], combine: Callable[[list[Sample]], float]) -> float | None:
        return next((combine(series[name]) for name in spellings if name in series), None)

    counters = [_total(series[name]) for name in names.progress if name in series]
    tokens = TokenCounts(
        prompt=newest(names.prompt_tokens, _total),
        cached=newest(names.cached_tokens, _total),
        answer=newest(names.answer_tokens, _total),
    )
    reading = Reading(
        waiting=newest(names.waiting, _total),
        running=newest(names.running, _total),
        kv_usage=newest(names.kv_usage, lambda samples: max(float(s.value) for s in samples)),
        progress=sum(counters) if counters else None,
        tokens=None if tokens == TokenCounts() else tokens,
    )
    if reading == Reading():
        raise MetricsError(_explain_missing(page, names, wanted))
    return reading


def _parse_queue_sizes(page: str, names: Metrics) -> Reading:
    """Parse the metrics of ComfyUI's wrapper, which are JSON with one key for each queue."""
    try:
        fields = msgspec.json.decode(page)
    except msgspec.DecodeError:
        raise MetricsError("is neither Prometheus's text format nor JSON") from None
    sizes = [fields[name] for name in names.waiting if type(fields.get(name)) in (int, float)]
    if not sizes:
        raise MetricsError(
            f"answers JSON without {', '.join(names.waiting)}; "
            "set BACKEND to the engine that runs there"
        )
    return Reading(waiting=float(sum(sizes)))


def _total(samples: list[Sample]) -> float:
    distinct: dict[frozenset[tuple[str, str]], float] = {}
    for sample in samples:
        key = frozenset(pair for pair in sample.labels.items() if pair[0] not in _REPEATING_LABELS)
        distinct[key] = max(distinct.get(key, 0.0), float(sample.value))
    return sum(distinct.values())


def _switch_on(names: Metrics) -> str:
    return f"switch them on in the engine{f' ({names.switch})' if names.switch else ''}"


def _advice(status: int, names: Metrics, settings: Settings) -> str:
    if status in (401, 403) and not settings.engine_metrics_key:
        return ": it needs a key and no key was given; set ENGINE_API_KEY or ENGINE_METRICS_KEY"
    if status in (401, 403):
        own_key = settings.engine_metrics_key != settings.engine_api_key
        return f": the key was refused; correct ENGINE_{'METRICS' if own_key else 'API'}_KEY"
    if status in (404, 405, 501):
        return f": metrics are switched off; {_switch_on(names)}"
    return ": the engine is loading or unwell"


def _explain_missing(page: str, names: Metrics, wanted: tuple[str, ...]) -> str:
    ours = set(_PREFIX.findall("".join(f"{name} 0\n" for name in wanted)))
    found = Counter(prefix for prefix in _PREFIX.findall(page) if prefix not in _LIBRARY_PREFIXES)
    expected = ", ".join(wanted[:3])
    if not found:
        return (
            f"lists no engine metrics: they are switched off or not there yet; {_switch_on(names)}"
        )
    if ours & found.keys():
        return (
            f"has none of {expected}: the engine has served no request yet, "
            "or this version spells them differently (the profile's `metrics` lists the names)"
        )
    return (
        f"has another engine's names ({found.most_common(1)[0][0]}), not {expected}; "
        "set BACKEND to the engine that runs there"
    )
