"""This module prints a benchmark's report in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD
from workergate.runtime.logs import printable
from workergate_bencher.measure.report import Percentiles, Report, Step

_HEADINGS = (
    "at\nonce",
    "\nlength",
    "work a\nsecond",
    "first token\np50/p95, s",
    "next token\np50/p95, ms",
    "\nok",
    "\nfailed",
    "\nwaiting",
    "\nrunning",
    "KV\nuse",
)
_WIDTH = 120  # The width is fixed, because a wrapped row is better than a truncated number.


def print_report(report: Report, *, applied: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    for step in report.steps:
        chosen = step.concurrency == report.chosen
        table.add_row(*_cells(step, chosen), style="bold" if chosen else None)
    if report.confirmation:
        table.add_row(*_cells(report.confirmation, chosen=False))
    console.print(table)
    lines = [*_footnotes(report), "", *_score_lines(report, applied), "", *_suggestions(report)]
    for line in lines:
        console.print(printable(line), soft_wrap=True)


def _cells(step: Step, chosen: bool) -> list[str]:
    def pair(values: Percentiles | None, factor: float, digits: int) -> str:
        return (
            f"{values.p50 * factor:.{digits}f}/{values.p95 * factor:.{digits}f}" if values else "-"
        )

    def gauge(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    return [
        f"{'* ' if chosen else ''}{step.concurrency}",
        f"{step.scale:.0%}",
        f"{step.throughput:,.1f}",
        pair(step.ttft_s, 1, 2),
        pair(step.between_tokens_s, 1000, 0),
        str(step.successes),
        str(step.failures),
        gauge(step.waiting, ".0f"),
        gauge(step.running, ".0f"),
        gauge(step.kv_usage, ".0%"),
    ]


def _footnotes(report: Report) -> list[str]:
    remarks: dict[str, list[str]] = {}
    for step in filter(None, (*report.steps, report.confirmation)):
        absent = [
            name for name in ("waiting", "running", "kv_usage") if getattr(step, name) is None
        ]
        for remark in (
            step.no_metrics and f"no metrics: {step.no_metrics}",
            absent and not step.no_metrics and f"the engine's metrics have no {', '.join(absent)}",
            step.first_failure and f"the first failure: {step.first_failure}",
        ):
            if remark:
                remarks.setdefault(remark, []).append(str(step.concurrency))
    return [
        "* the chosen step, from which the limits come",
        *(f"At {', '.join(dict.fromkeys(at))}, {remark}" for remark, at in remarks.items()),
    ]


def _score_lines(report: Report, applied: bool) -> list[str]:
    lines = [
        f"Score: {report.score:,.1f} workload units a second on {report.route}, "
        f"measured in {report.seconds:.0f} s.{' The worker now reports it.' if applied else ''}"
    ]
    if report.confirmation and report.confirmation.successes:
        lines.append("It comes from the last row, which measures the top once more.")
    if report.costs and report.costs.prompt_token is not None:
        lines.append(
            f"An answer token counts 1, and a prompt token {PROMPT_TOKEN_WORKLOAD:g}. "
            "The table counts answers alone."
        )
        lines.append(
            f"The engine writes {report.costs.score:,.1f} tokens a second, and reads one in "
            f"{report.costs.prompt_token:.2g} times the time that it takes to write one."
        )
    if (full := report.full_length) and not full.is_cut_off:
        lines.append(
            f"The table's requests were shortened. The score is for those of full length, with a "
            f"mean context of {full.context:,.0f} tokens; answers were timed at "
            f"{full.timed_context:,.0f}."
        )
    elif (report.confirmation or report.steps[0]).scale < 1:
        lines.append("Requests were shortened to fit the time; more --seconds makes them longer.")
    return lines + [f"Note: {note}." for note in report.notes]


def _suggestions(report: Report) -> list[str]:
    limits, step = report.limits, report.chosen_step()
    target = report.slo_ttft_s
    if target is None and step.ttft_s:
        target = 1.25 * step.ttft_s.p95  # Leave room for the noise of the next measurement.
    values = {
        "SLO_TTFT_SECONDS": target and float(f"{target:.3g}"),
        "MAX_QUEUE_TIME": limits.load and float(f"{limits.load / report.score:.3g}"),
        "TARGET_WAITING": limits.waiting,
        "KV_CEILING": limits.kv_usage,
    }
    if report.slo_ttft_s:
        heading = "Suggested settings. With this target a worker sets such limits itself:"
    else:
        heading = "Suggested settings. Set the first alone, and a worker finds the others itself:"
    return [
        heading,
        *(f"  {name}={value:g}" for name, value in values.items() if value is not None),
    ]
