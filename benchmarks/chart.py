"""The README's chart: a grid of small panels, each with our bar above the peers'.

It has no background, and its colours can be read on white and on black.
"""

from typing import NamedTuple
from xml.sax.saxutils import escape

from benchmarks.figures import written

_TEXT, _OURS, _PEER = "#737b85", "#2f81f7", "#9aa1a9"
_COLUMNS, _PANEL_WIDTH = 3, 280
_NAME_WIDTH, _LONGEST_BAR, _SHORTEST_BAR, _BAR_HEIGHT = 76, 118, 1.5, 11
_LINE, _GAP = 18, 14


class Panel(NamedTuple):
    title: str
    unit: str
    values: dict  # by subject, ours first


def draw(panels, caption):
    parts, top = [], 0
    for first in range(0, len(panels), _COLUMNS):
        row = panels[first : first + _COLUMNS]
        for column, panel in enumerate(row):
            parts.extend(_panel(panel, column * _PANEL_WIDTH, top))
        top += _LINE * (1 + max(len(panel.values) for panel in row)) + _GAP
    parts.append(_text(caption, 0, top))
    width, height = _COLUMNS * _PANEL_WIDTH, top + _LINE
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="{_TEXT}">'
    )
    return "\n".join([head, *parts, "</svg>\n"])


def _panel(panel, left, top):
    yield _text(panel.title, left, top, 'font-weight="bold"')
    for number, (name, value) in enumerate(panel.values.items()):
        x, y = left + _NAME_WIDTH, top + _LINE * (number + 1)
        length = max(_LONGEST_BAR * value / max(panel.values.values()), _SHORTEST_BAR)
        yield _text(name, left, y)
        yield (
            f'<rect x="{x}" y="{y + 3}" width="{length:.1f}" height="{_BAR_HEIGHT}" '
            f'fill="{_PEER if number else _OURS}"/>'
        )
        yield _text(written(value, panel.unit), x + length + 5, y)


def _text(text, x, top, *attributes):
    attributes = " ".join([f'x="{x:.0f}" y="{top + 13}"', *attributes])
    return f"<text {attributes}>{escape(text)}</text>"
