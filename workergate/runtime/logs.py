"""This module formats log lines as text or JSON.

Pass `extra={"request_idx": n}` when you log a line about a request.
"""

import json
import logging
import re
import socket
import time
from collections.abc import Callable
from contextvars import ContextVar

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Escape control characters, so that outside text cannot start a line or control a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def timestamp(epoch_s: float) -> str:
    moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch_s))
    return f"{moment}.{int(epoch_s % 1 * 1000):03}Z"


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service = service
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "service": self._service,
            "request_idx": getattr(record, "request_idx", None),
            "request_id": current_request_id.get(),
            "message": record.getMessage(),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        if self._as_json:
            return json.dumps({name: value for name, value in line.items() if value is not None})
        about = "" if line["request_idx"] is None else f"request {line['request_idx']}: "
        about = f"[{line['request_id']}] {about}" if line["request_id"] else about
        head = f"{line['time']} {line['level']:7} {self._service:8}"
        text = f"{head} {about}{printable(record.getMessage())}"
        return f"{text}\n{line['traceback']}" if line["traceback"] else text


def _is_wanted(record: logging.LogRecord) -> bool:
    if record.name.startswith("workergate"):
        return True
    # uvloop logs a failed DNS look-up even after its caller has timed out and logged that.
    late_look_up = record.exc_info and isinstance(record.exc_info[1], socket.gaierror)
    # Libraries' debug lines may hold headers and bodies, so only their warnings and errors pass.
    return record.levelno >= logging.WARNING and not late_look_up


def configure_logging(service: str, level: str = "info", log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, as_json=log_format == "json"))
    handler.addFilter(_is_wanted)
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.raiseExceptions = False  # A full disk must not turn each line into a traceback.


class LogLimiter:
    """This logs each cause at most once per interval, and says how many lines it left out."""

    def __init__(
        self,
        logger: logging.Logger,
        interval_s: float = 10,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._logger = logger
        self._interval_s = interval_s
        self._clock = clock
        self._quiet_until: dict[str, float] = {}
        self._left_out: dict[str, int] = {}

    def warn(self, cause: str, message: str, request_idx: int | None = None) -> None:
        now = self._clock()
        if now < self._quiet_until.get(cause, now):
            self._left_out[cause] = self._left_out.get(cause, 0) + 1
            return
        self._quiet_until[cause] = now + self._interval_s
        if left_out := self._left_out.pop(cause, 0):
            message = f"{message} ({left_out} more like this were not logged)"
        self._logger.warning("%s", message, extra={"request_idx": request_idx})
