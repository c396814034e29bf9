"""The figures of one run: each measure's values, by subject."""

import collections
import statistics
from typing import NamedTuple


class Measure(NamedTuple):
    name: str
    unit: str


class Figures:
    def __init__(self, title):
        self.title = title
        self._values = collections.defaultdict(lambda: collections.defaultdict(list))

    def add(self, measure, subject, value):
        self._values[measure][subject].append(value)

    def medians(self, measure):
        return {name: statistics.median(each) for name, each in self._values[measure].items()}

    def table(self):
        """Return the medians as a Markdown table, ready for the manual."""
        subjects = list(dict.fromkeys(name for each in self._values.values() for name in each))
        rows = [[self.title, *subjects], ["---"] * (1 + len(subjects))]
        for measure in self._values:
            shown = {name: written(it, measure.unit) for name, it in self.medians(measure).items()}
            rows.append([measure.name, *(shown.get(name, "") for name in subjects)])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def written(value, unit):
    """Write a value with no more digits than a noisy measurement deserves."""
    decimals = 0 if abs(value) >= 10 else 1 if abs(value) >= 2 else 2
    return f"{value:,.{decimals}f}{'' if unit == '%' else ' '}{unit}"
