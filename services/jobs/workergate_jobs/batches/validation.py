"""Validation checks every line before any runs, and stores the input in parts.

Each target has parts of its own, so that a busy model holds back no line for another.
"""

import collections

from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate.jobs.messages import Destination
from workergate_jobs.batches.input import (
    MOST_LINES,
    BadLineError,
    LineReader,
    Request,
    add_to_part,
    split_lines,
)
from workergate_jobs.batches.progress import Part, part_name
from workergate_jobs.blobs.interface import PIECE_BYTES, Blobs, Pieces
from workergate_jobs.front import Front
from workergate_jobs.records import Job, Problem, Target

_MOST_PROBLEMS = 100
_MOST_TARGETS = 100
_LINES_IN_A_PART = 100
# After one of these, the following lines would only repeat it.
_FATAL = ("invalid_encoding", "too_many_lines", "too_many_models")


class _Unsaved:
    def __init__(self) -> None:
        self.content, self.lines = bytearray(), 0


class Validation:
    def __init__(self, job: Job, blobs: Blobs, front: Front, writer: str) -> None:
        self.problems: list[Problem] = []
        self.targets: list[Target] = []
        self.parts: list[Part] = []
        self.total = 0
        self._job = job
        self._blobs = blobs
        self._front = front
        self._writer = writer
        self._known: dict[Destination, int | BadLineError] = {}
        self._unsaved: dict[int, _Unsaved] = collections.defaultdict(_Unsaved)  # by target

    async def run(self, content: Pieces) -> None:
        reader, number = LineReader(), 0
        async for line in split_lines(content):
            number += 1
            try:
                if request := reader.read(line, number):
                    await self._add(request)
            except BadLineError as error:
                message = f"line {number}: {error.problem.message}"
                self.problems.append(replace(error.problem, message=message, line=number))
                if len(self.problems) == _MOST_PROBLEMS or error.problem.code in _FATAL:
                    return
        if not (self.total or self.problems):
            self.problems.append(Problem("empty_file", "the file has no requests"))
        for target in list(self._unsaved):
            await self._save_part(target)

    async def _add(self, request: Request) -> None:
        if self.total == MOST_LINES:
            message = f"a batch may have {MOST_LINES:,} requests; split the file"
            raise BadLineError("too_many_lines", message)
        target = await self._target_of(Destination(self._job.team, request.route, request.model))
        self.targets[target].left += 1
        self.total += 1
        unsaved = self._unsaved[target]
        add_to_part(unsaved.content, request)
        unsaved.lines += 1
        if unsaved.lines == _LINES_IN_A_PART or len(unsaved.content) >= PIECE_BYTES:
            await self._save_part(target)

    async def _target_of(self, line: Destination) -> int:
        if line not in self._known:
            if len(self._known) == _MOST_TARGETS:
                message = f"a batch may name {_MOST_TARGETS} pairs of a route and a model"
                raise BadLineError("too_many_models", message)
            try:
                admission = await self._front.admit_line(line)
                self._known[line] = len(self.targets)
                self.targets.append(Target(line.route, admission.model, admission.group, 0))
            except HttpError as error:
                is_route = error.status == 404 and not error.code
                code, param = (
                    ("invalid_url", "url") if is_route else ("model_not_found", "body.model")
                )
                self._known[line] = BadLineError(code, str(error), param)
        if isinstance(known := self._known[line], BadLineError):
            raise known.with_traceback(None)
        return known

    async def _save_part(self, target: int) -> None:
        unsaved, first = self._unsaved.pop(target), self.parts[-1].end if self.parts else 0
        if not self.problems:
            part = Part(first, first + unsaved.lines, len(unsaved.content), self._writer, target)
            await self._blobs.put(part_name(self._job.id, part), bytes(unsaved.content))
            self.parts.append(part)
