"""The score that the worker reports follows the meter, and what the meter learns is saved."""

import asyncio
import math
import time
from typing import NoReturn

from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.metering.learned import LearnedFile
from workergate_proxy.metering.meter import Meter


class ScoreUpdater:
    def __init__(self, meter: Meter, readiness: Readiness, learned_file: LearnedFile) -> None:
        self._meter = meter
        self._readiness = readiness
        self._learned_file = learned_file

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(1)
            self._meter.tick(time.monotonic())
            self.update()
            self._learned_file.save_soon(self._meter.learned)

    def update(self) -> None:
        engine, score = self._readiness.engine, self._meter.score
        is_corrected = engine and not math.isclose(score, engine.score)
        # The score is rounded, because each change of it costs a report.
        self._readiness.corrected_score = float(f"{score:.3g}") if is_corrected else 0
        self._readiness.update()
