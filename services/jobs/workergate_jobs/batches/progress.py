"""A batch's progress is stored after its record, so it outlasts Redis. A new field needs a default.

Each line is in exactly one place: not fed yet, `open` as a job, or in one segment of the output.
A blob has its writer in its name, so that a keeper that was replaced overwrites nothing.
"""

from msgspec import Struct, field

from workergate_jobs.files import batch_folder
from workergate_jobs.records import Tokens

OUTPUT, ERRORS = "output", "errors"


class Part(Struct, array_like=True):
    """A part of the input has the lines from `first` up to `end`."""

    first: int
    end: int
    size: int
    writer: str


class Segment(Struct, array_like=True):
    """A segment is a stretch of the output file or the error file."""

    kind: str
    name: str
    lines: int
    size: int


class Progress(Struct, kw_only=True):
    parts: list[Part] = []  # those that have lines left
    fed: int = 0  # the number of the first line that has not become a job
    open: set[int] = set()
    segments: list[Segment] = []
    tokens: Tokens = field(default_factory=Tokens)
    # These are set when no more lines are to run.
    outcome: str = ""
    file_ids: dict[str, str] = {}  # by kind

    @property
    def size(self) -> int:
        return sum(each.size for each in self.parts) + sum(each.size for each in self.segments)

    def written(self, kind: str) -> int:
        return sum(each.lines for each in self.segments if each.kind == kind)

    def is_left(self, number: int) -> bool:
        return number >= self.fed or number in self.open


def part_name(batch_id: str, part: Part) -> str:
    return f"{batch_folder(batch_id)}/input.{part.first}.{part.writer}"
