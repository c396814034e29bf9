"""This module draws a load test's results as one chart. It needs matplotlib."""

import io
import math
import time
from collections import Counter
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from workergate_cli.loadtest.results import Percentiles, Request, Results, Summary, format_duration

_BLUE, _GREEN, _ORANGE, _RED, _GREY = "#3572b0", "#4c9f70", "#e69f00", "#c8443c", "#555555"
_FAILURE_COLOURS = (_ORANGE, _RED, "#8e5ea2", "#8c564b", "#e377c2", _GREY, "#56b4e9")
_STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "axes.titlepad": 23,  # Leave room for one row of a legend.
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.4,
    "text.parse_math": False,
}
_LAYOUT: list[Any] = [
    ["latency"] * 2 + ["split"] * 2 + ["first token"] * 2,
    ["completions"] * 4 + ["requests per worker"] * 2,
    ["ready"] * 4 + ["latency per worker"] * 2,
]
_MOST_BARS = 120
_MOST_DOTS = 5000


def draw(results: Results) -> bytes:
    summary = results.summary
    successful = [request for request in results.requests if request.ok]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((14, 10), dpi=100, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1))
        figure.suptitle(_headline(results), color=_RED if summary.fell_behind else "black")
        panels = figure.subplot_mosaic(_LAYOUT)
        latencies = [request.latency_s for request in successful]
        first_tokens = [r.first_token_s for r in successful if r.first_token_s is not None]
        _histogram(panels["latency"], "Latency", latencies, summary.latency_s)
        _histogram(
            panels["first token"], "Time to first token", first_tokens, summary.first_token_s
        )
        _route_against_worker(panels["split"], successful)
        _completions(panels["completions"], results)
        _ready_workers(panels["ready"], results)
        _per_worker(panels["requests per worker"], panels["latency per worker"], summary)
        panels["ready"].set_xlim(panels["completions"].get_xlim())
        for name, panel in panels.items():
            if not panel.has_data():
                lacking = (
                    "No streamed replies" if name == "first token" and successful else "No data"
                )
                panel.text(0.5, 0.5, lacking, ha="center", color=_GREY, transform=panel.transAxes)
                panel.set(xticks=[], yticks=[], xlabel="", ylabel="")
        png = io.BytesIO()
        figure.savefig(png, format="png")
    return png.getvalue()


def _headline(results: Results) -> str:
    plan, summary = results.plan, results.summary
    moment = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(results.started_at))
    behind = "\nThe load test fell behind its schedule" if summary.fell_behind else ""
    return (
        f"{plan.route} on endpoint {plan.endpoint!r}, {plan.instance} control plane, {moment}\n"
        f"{summary.sent:,} requests at {plan.rps:g} a second: {summary.succeeded:,} succeeded, "
        f"{summary.sent - summary.succeeded:,} did not{behind}"
    )


def _in_durations(axis: Axis) -> None:
    axis.set_major_formatter(lambda s, _: f"{s:g} s" if s >= 1 else f"{s * 1000:g} ms")
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _in_counts(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))


def _histogram(
    panel: Axes, title: str, durations: list[float], percentiles: Percentiles | None
) -> None:
    panel.set(title=title, ylabel="requests")
    if percentiles is None:
        return
    panel.hist(durations, bins=40, range=(0, percentiles.max * 1.02), color=_BLUE)
    marks = (
        ("p50", percentiles.p50, "black"),
        ("p95", percentiles.p95, _ORANGE),
        ("p99", percentiles.p99, _RED),
    )
    for name, seconds, colour in marks:
        panel.axvline(
            seconds, color=colour, linestyle="--", label=f"{name} {format_duration(seconds)}"
        )
    _in_durations(panel.xaxis)
    _in_counts(panel.yaxis)
    _legend_on_top(panel, columns=3)


def _route_against_worker(panel: Axes, successful: list[Request]) -> None:
    panel.set(title="Route time against worker time", xlabel="at the worker", ylabel="for a ticket")
    if not successful:
        return
    shown = successful[:: math.ceil(len(successful) / _MOST_DOTS)]
    worker_s, route_s = [r.worker_s or 0 for r in shown], [r.route_s or 0 for r in shown]
    panel.scatter(worker_s, route_s, s=12, color=_BLUE, alpha=0.5, linewidths=0)
    panel.set(xlim=(0, max(worker_s) * 1.05), ylim=(0, max(route_s) * 1.05))
    _in_durations(panel.xaxis)
    _in_durations(panel.yaxis)


def _completions(panel: Axes, results: Results) -> None:
    summary = results.summary
    bar_s = math.ceil(summary.duration_s / _MOST_BARS)
    bars = range(int(summary.duration_s / bar_s) + 1)
    ends = Counter((r.outcome, int(r.ended_s / bar_s)) for r in results.requests)
    success_outcomes = {request.outcome for request in results.requests if request.ok}
    failures = sorted(summary.outcomes.keys() - success_outcomes)
    colours = dict.fromkeys(sorted(success_outcomes), _GREEN)
    colours |= {
        name: _FAILURE_COLOURS[i % len(_FAILURE_COLOURS)] for i, name in enumerate(failures)
    }
    stacked = [0.0] * len(bars)
    for outcome, colour in colours.items():
        rates = [ends[outcome, bar] / bar_s for bar in bars]
        label = f"{outcome} ({summary.outcomes[outcome]:,})"
        middles = [(bar + 0.5) * bar_s for bar in bars]
        panel.bar(middles, rates, 0.9 * bar_s, bottom=stacked, color=colour, label=label)
        stacked = [below + rate for below, rate in zip(stacked, rates, strict=True)]
    panel.axhline(results.plan.rps, color=_GREY, linestyle=":", label="rate asked for")
    panel.set(title="Completions and errors a second, by status", ylabel="requests a second")
    panel.set(xlim=(0, len(bars) * bar_s), ylim=(0, 1.08 * max(*stacked, results.plan.rps)))
    _legend_on_top(panel, columns=6)


def _ready_workers(panel: Axes, results: Results) -> None:
    panel.set(title="Ready workers", xlabel="seconds since the start")
    if all(count is None for _, count in results.ready_workers):
        return
    moments = [moment for moment, _ in results.ready_workers]
    moments.append(max(moments[-1], results.summary.duration_s))
    counts = [math.nan if count is None else count for _, count in results.ready_workers]
    panel.stairs(counts, moments, fill=True, color=_BLUE, alpha=0.15)
    panel.stairs(counts, moments, baseline=None, color=_BLUE, linewidth=2)
    panel.set_ylim(0, max(count or 0 for _, count in results.ready_workers) + 1)
    _in_counts(panel.yaxis)


def _per_worker(requests: Axes, latency: Axes, summary: Summary) -> None:
    requests.set_title("Requests per worker")
    latency.set_title("Latency per worker")
    if not summary.workers:
        return
    workers, rows = summary.workers.values(), range(len(summary.workers))
    succeeded = [worker.succeeded for worker in workers]
    failed = [worker.requests - worker.succeeded for worker in workers]
    requests.barh(rows, succeeded, 0.6, color=_GREEN, label="succeeded")
    requests.barh(rows, failed, 0.6, left=succeeded, color=_RED, label="failed")
    _in_counts(requests.xaxis)
    for name, offset, colour in (("p50", -0.16, _BLUE), ("p95", 0.16, _ORANGE)):
        seconds = [getattr(worker.latency_s, name, 0) for worker in workers]
        latency.barh([row + offset for row in rows], seconds, 0.3, color=colour, label=name)
    _in_durations(latency.xaxis)
    names = [url.partition("://")[2] for url in summary.workers]
    for panel in (requests, latency):
        panel.set_yticks(rows, names, fontsize=min(10, 150 / len(rows)))
        panel.set(xlim=(0, None), ylim=(len(rows) - 0.4, -0.5))
        panel.grid(False, axis="y")
        _legend_on_top(panel, columns=2)


def _legend_on_top(panel: Axes, columns: int) -> None:
    """Put the legend between the title and the plot, where it hides nothing."""
    legend = panel.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderpad=0, columnspacing=1
    )
    panel.set_title(panel.get_title("left"), pad=6 + 17 * math.ceil(len(legend.texts) / columns))
