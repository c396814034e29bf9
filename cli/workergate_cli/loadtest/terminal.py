"""This module prints a load test's progress and its summary."""

import asyncio

from msgspec.structs import astuple
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from workergate.runtime.logs import printable
from workergate_cli.loadtest.results import LATE_S, Percentiles, Results, format_duration
from workergate_cli.loadtest.runner import LoadTest


async def show_progress(test: LoadTest, total: int) -> None:
    console = Console(stderr=True, highlight=False)
    while not console.is_terminal:
        await asyncio.sleep(5)
        console.print(f"{test.ended}/{total} ended, {test.activity}")
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("", total=total)
        while True:
            progress.update(bar, completed=test.ended, description=test.activity, refresh=True)
            await asyncio.sleep(0.5)


def print_summary(results: Results) -> None:
    # Markup is off, because workers' addresses and messages are untrusted text.
    console = Console(markup=False, emoji=False, highlight=False)
    summary, plan = results.summary, results.plan
    rate = f" at {summary.sent_per_s:,.1f} a second" if summary.sent_per_s else ""
    console.print(
        f"Sent {summary.sent:,} of {plan.requests:,} requests to {plan.route}{rate}; "
        f"{summary.succeeded:,} succeeded in {format_duration(summary.duration_s)}.",
        soft_wrap=True,
    )
    timings = _table("Successes", "p50", "p95", "p99", "max")
    for name, durations in (
        ("Latency", summary.latency_s),
        ("Route time", summary.route_s),
        ("Worker time", summary.worker_s),
        ("First token", summary.first_token_s),
    ):
        if durations:
            timings.add_row(name, *_cells(durations))
    workers = _table("Worker", "requests", "succeeded", "p50", "p95")
    for url, worker in summary.workers.items():
        counts = f"{worker.requests:,}", f"{worker.succeeded:,}"
        workers.add_row(printable(url), *counts, *_cells(worker.latency_s)[:2])
    outcomes = _table("Outcome", "requests")
    if results.examples:
        outcomes.add_column("first message", overflow="fold")
    for outcome, count in summary.outcomes.items():
        example = [printable(results.examples[outcome])] if outcome in results.examples else []
        outcomes.add_row(outcome, f"{count:,}", *example)
    for table in (timings, workers, outcomes):
        if table.rows:
            console.print("", table)
    console.print()
    if found := results.utilisation:
        reported = "unknown" if found.reported is None else f"{found.reported:.2f}"
        console.print(
            f"Utilisation: {reported} reported, {found.measured:.2f} measured "
            f"({found.saturating_rps:.3g} requests a second saturate the endpoint).",
            soft_wrap=True,
        )
    if summary.fell_behind:
        console.print(
            f"The load test fell behind: {summary.late:,} requests started over "
            f"{format_duration(LATE_S)} late, and their latencies include that. "
            "Lower --rps, or give it a core of its own.",
            style="bold yellow",
            soft_wrap=True,
        )


def _table(first: str, *numbers: str) -> Table:
    table = Table(first, box=None, pad_edge=False)
    for name in numbers:
        table.add_column(name, justify="right")
    return table


def _cells(durations: Percentiles | None) -> list[str]:
    return [format_duration(seconds) for seconds in astuple(durations)] if durations else []
