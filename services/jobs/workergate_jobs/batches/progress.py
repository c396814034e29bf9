"""A batch's progress is stored after its record, so it outlasts Redis. A new field needs a default.

Each line is in exactly one place: not fed yet, `open` as a job, or in one segment of the output.
A blob has its writer in its name, so that a keeper that was replaced overwrites nothing.
"""

import collections
from collections.abc import Collection

from msgspec import Struct, field

from workergate_jobs.files import batch_folder
from workergate_jobs.records import Tokens

OUTPUT, ERRORS = "output", "errors"


class Part(Struct, array_like=True):
    """A part of the input has the lines from `first` up to `end`, which share a target."""

    first: int
    end: int
    size: int
    writer: str
    target: int
    is_fed: bool = False  # its lines have been opened

    @property
    def numbers(self) -> range:
        return range(self.first, self.end)


class Segment(Struct, array_like=True):
    """A segment is a stretch of the output file or the error file."""

    kind: str
    name: str
    lines: int
    size: int


class Progress(Struct, kw_only=True):
    parts: list[Part] = []  # those that have lines left
    open: set[int] = set()
    segments: list[Segment] = []
    tokens: Tokens = field(default_factory=Tokens)
    outcome: str = ""  # this is set when no more lines are to run
    file_ids: dict[str, str] = {}  # by kind

    @property
    def size(self) -> int:
        return sum(each.size for each in self.parts) + sum(each.size for each in self.segments)

    def written(self, kind: str) -> int:
        return sum(each.lines for each in self.segments if each.kind == kind)

    def left_in(self, part: Part) -> Collection[int]:
        return self.open.intersection(part.numbers) if part.is_fed else part.numbers

    def by_target(self, numbers: set[int]) -> dict[int, list[int]]:
        """Return those lines for each target, in order. Any other target has an empty list."""
        found: dict[int, list[int]] = collections.defaultdict(list)
        for part in (each for each in self.parts if each.is_fed):
            found[part.target] += sorted(numbers.intersection(part.numbers))
        return found


def part_name(batch_id: str, part: Part) -> str:
    return f"{batch_folder(batch_id)}/input.{part.first}.{part.writer}"
