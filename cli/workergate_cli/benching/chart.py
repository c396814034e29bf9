"""This module charts a benchmark's throughput against its latency. It needs matplotlib."""

import io

from matplotlib.figure import Figure

from workergate_bencher.measure.report import Report

_BLUE, _ORANGE, _RED, _GREY = "#3572b0", "#e69f00", "#c8443c", "#555555"


def draw(report: Report) -> bytes:
    figure = Figure(figsize=(9, 5.5), dpi=100, layout="constrained")
    panel = figure.subplots()
    points = [(s.concurrency, s.throughput, s.ttft_s) for s in report.steps if s.ttft_s]
    throughputs = [throughput for _, throughput, _ in points]
    panel.plot(throughputs, [t.p95 for *_, t in points], "o-", color=_BLUE, label="p95")
    panel.plot(throughputs, [t.p50 for *_, t in points], ".--", color=_BLUE, alpha=0.4, label="p50")
    for concurrency, throughput, ttft in points:
        spot = (throughput, ttft.p95)
        panel.annotate(str(concurrency), spot, (-10, 8), textcoords="offset points", ha="right")
        if concurrency == report.chosen:
            label = f"chosen: {concurrency} at once"
            panel.plot(*spot, "o", ms=15, mfc="none", mec=_ORANGE, mew=2.5, label=label)
    if (last := report.confirmation) and last.ttft_s:
        label = f"{last.concurrency} at once again, with longer requests (p95)"
        panel.plot(last.throughput, last.ttft_s.p95, "D", color=_GREY, label=label)
    panel.axvline(report.score, color=_GREY, linestyle=":", label=f"score: {report.score:,.1f}")
    if report.slo_ttft_s:
        label = f"target: {report.slo_ttft_s:g} s"
        panel.axhline(report.slo_ttft_s, color=_RED, linestyle="--", label=label)
    subject = report.fingerprint.model if report.fingerprint else ""
    panel.set_title(
        f"{subject} {report.route}".strip(), loc="left", weight="bold", parse_math=False
    )
    panel.set(
        xlabel="throughput, workload units a second (each point is labelled with its concurrency)",
        ylabel="time to first token, seconds",
        xlim=(0, max(report.score, *throughputs) * 1.08),
        ylim=(0, panel.get_ylim()[1] * 1.05),
    )
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)
    panel.legend(loc="upper left")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
