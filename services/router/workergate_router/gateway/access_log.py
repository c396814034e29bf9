"""The access log has one line for each request. It quotes nothing of the request but its id.

The lines are written in batches, because `logging` would add a tenth to a request's CPU time.
"""

import asyncio
import contextlib
import logging
import sys
import time

import msgspec

from workergate.runtime.logs import timestamp
from workergate.vast.usage import OWN

log = logging.getLogger(__name__)

_BATCH_S = 0.05
_TEXT_HEAD = "{} info    router   request {{"
_JSON_HEAD = '{{"time":"{}","level":"info","service":"router","message":"request",'


class AccessLine(msgspec.Struct, gc=False):
    request_id: str  # the client's X-Request-Id only if that is well formed
    team: str
    route: str = ""
    model: str = ""
    status: int = 0
    request_idx: int | None = None
    worker: int | None = None  # the last that it was sent to
    served_by: str = OWN  # whose worker that is
    attempts: int = 0
    moves: int = 0  # the attempts that followed one that had started
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False  # the engine did not state all of these counts
    engine_ms: int = 0
    # These three count from the request's arrival.
    wait_ms: int | None = None  # until a worker took it
    first_byte_ms: int | None = None
    total_ms: int = 0


class AccessLog:
    def __init__(self, log_format: str) -> None:
        self._head = _JSON_HEAD if log_format == "json" else _TEXT_HEAD
        self._is_on = log.isEnabledFor(logging.INFO)
        self._lines: list[AccessLine] = []
        self._encoder = msgspec.json.Encoder()

    def add(self, line: AccessLine) -> None:
        if self._is_on:
            if not self._lines:
                asyncio.get_running_loop().call_later(_BATCH_S, self.flush)
            self._lines.append(line)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        head = self._head.format(timestamp(time.time()))
        # Each line's opening brace gives way to the head. JSON has no raw line break inside a line.
        text = ("\n" + self._encoder.encode_lines(lines).decode()).replace("\n{", f"\n{head}")
        with contextlib.suppress(OSError, ValueError):  # a full disk must not stop the router
            sys.stderr.write(text[1:])
            sys.stderr.flush()
