from xml.etree import ElementTree

import pytest

from benchmarks.chart import Panel, draw
from benchmarks.figures import Figures, Measure, written


def test_the_table_has_each_subjects_median_and_leaves_a_gap_for_none():
    figures, cpu, start = Figures("Worker"), Measure("CPU", "µs"), Measure("Start", "s")
    for subject, value in [("ours", 300), ("peer", 4000), ("ours", 9000), ("ours", 310)]:
        figures.add(cpu, subject, value)
    figures.add(start, "peer", 0.614)

    assert figures.table().splitlines() == [
        "| Worker | ours | peer |",
        "| --- | --- | --- |",
        "| CPU | 310 µs | 4,000 µs |",
        "| Start |  | 0.61 s |",
    ]


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [(14900.4, "µs", "14,900 µs"), (7.26, "s", "7.3 s"), (0, "%", "0.00%")],
)
def test_a_figure_is_rounded_by_its_size(value, unit, text):
    assert written(value, unit) == text


def test_bars_are_in_proportion_labelled_and_inside_the_chart():
    panel = Panel("CPU & more", "µs", {"ours": 50, "peer": 200, "tiny": 0.01})

    svg = ElementTree.fromstring(draw([panel] * 4, "The caption"))

    bars = [bar.attrib for bar in svg.findall("{*}rect")]
    ours, peer, tiny = (float(bar["width"]) for bar in bars[:3])
    assert (peer / ours, tiny >= 1) == (pytest.approx(4), True)
    assert bars[0]["fill"] != bars[1]["fill"] == bars[2]["fill"]
    assert len({(bar["x"], bar["y"]) for bar in bars}) == 12
    assert all(float(bar["x"]) + float(bar["width"]) < int(svg.get("width")) for bar in bars)
    texts = svg.findall("{*}text")
    assert {"CPU & more", "peer", "200 µs", "The caption"} <= {text.text for text in texts}
    assert all(int(text.get("y")) < int(svg.get("height")) for text in texts)
