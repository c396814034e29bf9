"""A batch's run feeds its lines to the runner, collects their results, and ends the batch.

Each step first stores the progress, and then makes Redis agree with it. So the run may be killed at
any point, and Redis may lose its last changes: the next run goes on from what is stored.
"""

import asyncio
import secrets
import time

import msgspec
from msgspec.structs import replace

from workergate_jobs.batches import ids
from workergate_jobs.batches.file_store import OUTPUT_PURPOSE, FileStore
from workergate_jobs.batches.lines import Census, LineJobs, NotKeptError
from workergate_jobs.batches.progress import ERRORS, OUTPUT, Progress, part_name
from workergate_jobs.batches.results import LostResultError, Results
from workergate_jobs.batches.schedule import Pace, lines_behind
from workergate_jobs.batches.validation import Validation
from workergate_jobs.files import Record, batch_folder, read_whole
from workergate_jobs.front import Front
from workergate_jobs.records import Batch, End, File, Job, Problem, failure
from workergate_jobs.store import Store

KEPT_S = 30 * 86_400  # an ended batch is listed for this long

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1
# A target has so many lines queued, but fewer if they are large, because the gateway holds some.
_QUEUED_LINES, _QUEUED_BYTES = 200, 2**22
# Results are collected when so many have ended, or after a time that grows with the batch's age.
# That keeps the segments few.
_LINES_IN_A_SEGMENT, _LEAST_GAP_S, _AGE_OVER_GAP = 200, 2, 50
_KINDS = {"succeeded": OUTPUT, "failed": ERRORS}


class BatchRun:
    job: Job
    batch: Batch

    def __init__(
        self, batch_id: str, keeper: str, store: Store, file_store: FileStore, front: Front
    ) -> None:
        self._id = batch_id
        self._keeper = keeper
        self._store = store
        self._file_store = file_store
        self._files = file_store.files
        self._front = front
        self._lines = LineJobs(store, batch_id, keeper)
        self._results = Results(file_store.files)
        self._progress = Progress()
        self._pace = Pace()
        self._collected_at = time.time()

    async def run(self, validating: dict[str, asyncio.Lock]) -> None:
        """Raise NotKeptError or one of REDIS_ERRORS if it cannot go on now.

        `validating` has a lock for each team, so that many batches at once take no more memory.
        """
        if (found := await self._store.find(self._id)) is None or found.job.batch is None:
            return
        self.job, self.batch = found.job, found.job.batch
        try:
            await self._load()
            if self.batch.status == "validating":
                async with validating[self.job.team]:
                    await self._validate()
            if not self._progress.outcome:
                await self._work()
            if not self.job.end:
                await self._write_files()
        except (FileNotFoundError, ValueError):
            self._fail([Problem("storage_damaged", "a part of the batch is missing or damaged")])
        await self._end()

    async def _load(self) -> None:
        record, start, rest = await self._files.read_record(self._id)
        assert record.job.batch
        cancelled_at = self.job.cancelled_at or record.job.cancelled_at
        self.job, self.batch = replace(record.job, cancelled_at=cancelled_at), record.job.batch
        if stored := start + await read_whole(rest):
            self._progress = msgspec.json.decode(stored, type=Progress)

    async def _validate(self) -> None:
        file = await self._file_store.find(self.batch.input_file_id)
        if file is None:
            self._fail([Problem("file_not_found", "the input file has expired")])
            return
        validation = Validation(self.job, self._files.blobs, self._front, secrets.token_hex(4))
        await validation.run(self._files.read_result(file))
        if validation.problems:
            self._fail(validation.problems)
            return
        self.batch.targets, self.batch.total = validation.targets, validation.total
        self._progress.parts = validation.parts
        self._reach("in_progress")
        await self._save()

    async def _work(self) -> None:
        job, progress, pause_s, earlier = self.job, self._progress, _SHORTEST_PAUSE_S, None
        while True:
            census = await self._lines.census()
            job.cancelled_at = job.cancelled_at or census.cancelled_at
            if job.cancelled_at or time.time() >= job.deadline_at:
                # What is stopped here can end no more, so the next census is the last.
                await self._lines.stop(census.by_state["queued"] | census.by_state["running"])
                await self._collect(await self._lines.census())
                break
            await self._feed(census)
            await self._show(census)
            if behind := lines_behind(job, time.time()):
                for queued in progress.by_target(census.by_state["queued"]).values():
                    await self._lines.hurry(queued[:behind])
            if self._should_collect(census):
                await self._collect(census)
            if not progress.parts:
                break
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if census == earlier else _SHORTEST_PAUSE_S
            earlier = census
            await asyncio.sleep(pause_s)

        is_late = bool(progress.parts)
        progress.outcome = (
            "cancelled" if job.cancelled_at else "expired" if is_late else "completed"
        )
        self.batch.completed, self.batch.running = progress.written(OUTPUT), 0
        self.batch.failed, self.batch.expected_end_at = (
            self.batch.total - self.batch.completed,
            None,
        )
        self._reach("finalizing")
        await self._save()

    async def _feed(self, census: Census) -> None:
        """Open more lines if few are queued, and make the jobs in Redis those of the open lines."""
        progress, present = self._progress, census.all
        waiting = progress.by_target(census.by_state["queued"] | (progress.open - present))
        were_open = len(progress.open)
        for part in (each for each in progress.parts if not each.is_fed):
            most = min(_QUEUED_LINES, _QUEUED_BYTES * len(part.numbers) / part.size)
            if len(waiting[part.target]) < most:
                part.is_fed = True
                progress.open.update(part.numbers)
                waiting[part.target] += part.numbers
        if len(progress.open) > were_open:
            await self._save()
        await self._lines.drop(present - progress.open)
        missing = progress.open - present
        for part in (each for each in progress.parts if missing and each.is_fed):
            if not missing.isdisjoint(part.numbers):
                content = await read_whole(self._files.blobs.read(part_name(self._id, part)))
                lines = self._lines.jobs_in(self.job, part, content)
                await self._lines.add([line for number, line in lines if number in missing])

    async def _show(self, census: Census) -> None:
        """Tell Redis the counts, which include the lines that have yet to be collected."""
        batch, progress, before = self.batch, self._progress, replace(self.batch)
        batch.completed, batch.failed = (
            progress.written(kind) + len(census.by_state[state] & progress.open)
            for state, kind in _KINDS.items()
        )
        batch.running, done = len(census.by_state["running"]), batch.completed + batch.failed
        batch.expected_end_at = self._pace.expected_end_at(
            done, batch.running, batch.total, time.time()
        )
        if batch != before:
            await self._amend(batch=batch)

    def _should_collect(self, census: Census) -> bool:
        progress, now = self._progress, time.time()
        ended = sum(len(census.by_state[state] & progress.open) for state in _KINDS)
        gap_s = max((now - self.job.created_at) / _AGE_OVER_GAP, _LEAST_GAP_S)
        is_last = ended == len(progress.open) and all(each.is_fed for each in progress.parts)
        return is_last or ended >= (1 if now > self._collected_at + gap_s else _LINES_IN_A_SEGMENT)

    async def _collect(self, census: Census) -> None:
        """Move the results of the lines that have ended into segments."""
        progress, were_open = self._progress, set(self._progress.open)
        for state, kind in _KINDS.items():
            if not (lines := await self._lines.fetch(census.by_state[state] & progress.open)):
                continue
            try:
                segment = await self._results.write_segment(self.job, kind, lines, progress.tokens)
            except LostResultError as error:  # it runs again, or fails if it must not
                await self._lines.drop([ids.line_number(error.line.id)])
                raise NotKeptError from None
            progress.segments.append(segment)
            for line in (each.line for each in lines if each.line):
                progress.open.remove(line.number)
                self.batch.targets[line.target].left -= 1
        done = [each for each in progress.parts if not progress.left_in(each)]
        progress.parts = [each for each in progress.parts if progress.left_in(each)]
        self.batch.tokens, self._collected_at = progress.tokens, time.time()
        await self._save()
        await self._lines.drop(were_open - progress.open)
        if done:
            await self._files.blobs.delete(*(part_name(self._id, each) for each in done))

    async def _write_files(self) -> None:
        batch = self.batch
        output = await self._write_file(OUTPUT) if batch.completed else None
        errors = await self._write_file(ERRORS) if batch.failed else None
        batch.output_file_id, batch.error_file_id = output, errors  # clients see both or neither

    async def _write_file(self, kind: str) -> str:
        """Return the file's id. Each try has its own, for a keeper that was replaced may go on."""
        progress, file_store, team = self._progress, self._file_store, self.job.team
        if earlier := progress.file_ids.get(kind):
            # A draft that Redis has lost is begun again, only so that its content is removed.
            tried = await file_store.find(earlier) or await file_store.begin(earlier, team, 0)
            if tried.file:
                return tried.id
            await file_store.discard(tried)
        file_id = progress.file_ids[kind] = ids.new_id(ids.FILE, time.time())
        await self._save()
        draft = await file_store.begin(file_id, team, 0)
        try:
            size = await file_store.write(draft, self._results.content(self.job, progress, kind))
            await self._check_keeper()
        except BaseException:
            await file_store.discard(draft)
            raise
        file = File(f"{self._id}_{'error' if kind == ERRORS else kind}.jsonl", OUTPUT_PURPOSE)
        await file_store.publish(draft, file, size, self.batch.output_lasts_s)
        return file_id

    def _fail(self, problems: list[Problem]) -> None:
        self.batch.problems, self._progress = problems, Progress(outcome="failed")

    async def _end(self) -> None:
        """Remove the batch's lines and folder. Until its end is in Redis, it stays in keeping."""
        job, outcome = self.job, self._progress.outcome
        await self._lines.drop((await self._lines.census()).all)
        await self._files.blobs.delete_folder(batch_folder(self._id))
        if not job.end:
            self._reach(outcome)
            job.end = End("succeeded", time.time()) if outcome == "completed" else failure(outcome)
            job.state, job.expires_at, job.is_closed = job.end.state, job.end.at + KEPT_S, True
            self._progress = Progress(outcome=outcome)
        await self._save(state=job.state, end=job.end, expires_at=job.expires_at, is_closed=True)

    def _reach(self, status: str) -> None:
        self.batch.status, self.batch.reached_at[status] = status, time.time()

    async def _save(self, **more: object) -> None:
        await self._check_keeper()
        self.job.size = self._progress.size
        await self._files.save_record(Record(self.job), msgspec.json.encode(self._progress))
        await self._amend(batch=self.batch, size=self.job.size, **more)

    async def _check_keeper(self) -> None:
        await self._amend(team=self.job.team)  # this changes nothing

    async def _amend(self, **fields: object) -> None:
        if not await self._store.amend(self._id, self._keeper, **fields):
            raise NotKeptError
