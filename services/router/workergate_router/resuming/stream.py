"""A resumable stream passes whole events on to its client, from one worker after another.

The first worker's events pass unchanged, and are read only if the stream breaks or grows long.
"""

import re
from collections.abc import Callable

from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.http.relay import PieceHandler
from workergate_router.request import Payload
from workergate_router.resuming import prefills
from workergate_router.resuming.answer import Answer
from workergate_router.resuming.chat import ChatAnswer
from workergate_router.resuming.events import (
    Event,
    decode_event,
    encode_event,
    length_of_whole_events,
    split_events,
)
from workergate_router.resuming.messages import MessagesAnswer
from workergate_router.resuming.responses import ResponsesAnswer
from workergate_router.resuming.seam import CannotContinueError, Seam

ANSWERS: dict[str, Callable[[], Answer]] = {
    prefills.CHAT: ChatAnswer,
    prefills.COMPLETIONS: ChatAnswer,
    prefills.MESSAGES: MessagesAnswer,
    prefills.RESPONSES: ResponsesAnswer,
}

_MOST_UNREAD_BYTES = 65_536
_LONGEST_EVENT_BYTES = 4_000_000
_ODD_EVENT = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_TAIL_BYTES = 100
_has_last_event = re.compile(rb'(data: ?\[DONE\]|"message_stop"\s*\})\s*$').search
_asks_for_usage = re.compile(rb'"include_usage"\s*:\s*true').search
_CALLERS_ERRORS = (
    "invalid_request_error",
    "BadRequestError",
    "exceed_context_size_error",
    "validation",
)


class ResumableStream:
    __slots__ = (
        *("_answer", "_held", "_path", "_payload", "_stop_reply", "_unread", "_write"),
        *("_has_passed_error", "_prefills"),
        *("failure", "is_torn"),
    )

    def __init__(self, path: str, payload: Payload) -> None:
        self.failure: HttpError | None = None  # why the latest reply was stopped, if it was
        self.is_torn = False  # the client has part of an event
        self._path, self._payload = path, payload
        self._answer = ANSWERS[path]()
        self._has_passed_error = False
        self._held = bytearray()  # the start of an event
        self._unread = bytearray()
        self._prefills: list[prefills.Prefill] = []  # kept for one move, to parse the prompt once

    @property
    def answer(self) -> Answer:
        """Return the answer, brought up to date with all that the client has got."""
        self._read_unread()
        return self._answer

    @property
    def is_whole(self) -> bool:
        """Return whether a reply that has ended in good order has given the whole answer.

        Ollama and llama.cpp may end a stream like that when they are stopped in mid-answer.
        """
        if self._has_passed_error or self.is_torn or _has_last_event(self._unread[-_TAIL_BYTES:]):
            return True
        answer = self.answer
        return answer.has_ended or answer.is_finished or not answer.expects_end

    def ways_to_continue(self) -> list[prefills.Prefill]:
        """Return none if the request can just be repeated. Raise CannotContinueError if unsafe."""
        answer = self.answer
        if answer.obstacle:
            raise CannotContinueError(answer.obstacle)
        if not (answer.text_events or answer.is_finished):
            return []
        if not self._prefills:
            self._prefills = prefills.prefills_for(self._path, self._payload.fields, answer.text)
        return self._prefills

    def missing_end(self) -> bytes | None:
        """Return what a broken stream lacks if that needs no engine, and otherwise None."""
        answer = self.answer
        if answer.has_ended:
            return b""
        fields = self._payload.fields
        wants_usage = _asks_for_usage(fields.get("stream_options", b""))
        lacks_usage = not answer.has_usage and wants_usage
        if lacks_usage or not answer.is_finished or prefills.has_several_answers(fields):
            return None
        return encode_event(answer.last_event)

    def connect(
        self, write: PieceHandler, stop_reply: Callable[[], None], seam: Seam | None
    ) -> None:
        """Begin to take a worker's reply. With a `seam`, that reply is a continuation."""
        self._write, self._stop_reply, self.failure = write, stop_reply, None
        self._held.clear()
        self._prefills = []
        if seam:
            self.answer.begin_splice(seam)

    def write(self, piece: bytes) -> None:
        if self._held or piece[-2:] != b"\n\n" or self.is_torn:
            piece = self._whole_events(piece)
        # On bytes, `in` raises and catches an exception inside, so `find` is quicker.
        may_be_failure = piece.find(b"error") >= 0 or piece.find(b"abort") >= 0
        if may_be_failure or self._answer.seam or self.failure:
            piece = b"".join(map(self._inspect, split_events(piece)))
        if not piece:
            return
        self._write(piece)
        if not self._answer.seam:
            self._unread += piece
            if len(self._unread) > _MOST_UNREAD_BYTES:
                self._read_unread()

    def flush(self) -> None:
        """Pass on the rest of a reply that has ended without the empty line of its last event."""
        if not self._held or self.failure or not _is_whole_event(self._held):
            return
        if self._answer.seam:
            self.write(b"\n\n")
        else:
            self._write(bytes(self._held))
            self._unread += self._held + b"\n\n"

    def _read_unread(self) -> None:
        unread, self._unread = bytes(self._unread), bytearray()
        for text in split_events(unread):
            try:
                if event := decode_event(text):
                    self._answer.read(event)
            except _ODD_EVENT:
                self._answer.obstacle = "it has an event of an unknown form"

    def _whole_events(self, piece: bytes) -> bytes:
        start = len(self._held)
        self._held += piece
        if self.is_torn or start > _LONGEST_EVENT_BYTES:
            self.is_torn, self.answer.obstacle = True, "it has a very long event"
            self._write(bytes(self._held))
            self._held.clear()
        whole = bytes(self._held[: length_of_whole_events(self._held, start)])
        del self._held[: len(whole)]
        return whole

    def _inspect(self, text: bytes) -> bytes:
        """Return what the client gets for one event. A failure of the engine's stops the reply."""
        answer, seam = self._answer, self._answer.seam
        if self.failure:
            return b""
        try:
            event = decode_event(text)
            if event is None:
                return text
            if error := _error_in(event):
                if seam or not _is_callers(error):
                    return self._fail(_as_failure(error, event))
                self._has_passed_error = True
            if not seam:
                return text
            spliced = answer.splice(event, seam)
            for each in spliced:
                answer.read(each)
            return b"".join(map(encode_event, spliced))
        except (CannotContinueError, *_ODD_EVENT) as problem:
            if not seam:
                return text
            is_known = isinstance(problem, CannotContinueError)
            answer.obstacle = str(problem) if is_known else "its continuation has an unknown form"
            return self._fail(HttpError(502, "a worker broke off its reply", DO_NOT_REPEAT))

    def _fail(self, failure: HttpError) -> bytes:
        self.failure = failure
        self._stop_reply()
        return b""


def _is_whole_event(text: bytearray) -> bool:
    try:
        decode_event(bytes(text))
    except _ODD_EVENT:
        return False
    return True


def _error_in(event: Event) -> Event | None:
    """Return the fields of the error that an event reports, in any engine's shape."""
    if any(choice.get("finish_reason") == "abort" for choice in event.get("choices") or ()):
        return {"message": "the engine aborted its answer"}
    error = event.get("error") or (event.get("response") or {}).get("error")
    if isinstance(error, dict):
        return error
    if error or event.get("type") in ("error", "response.failed"):
        return {"message": str(error or "the engine has failed")} | event
    return None


def _is_callers(error: Event) -> bool:
    """Return whether the request has caused the error, so that another worker would fail too."""
    has_kind = any(error.get(name) in _CALLERS_ERRORS for name in ("type", "error_type"))
    return has_kind or any(
        error.get(name) in range(400, 500) for name in ("code", "http_status_code")
    )


def _as_failure(error: Event, event: Event) -> HttpError:
    failure = HttpError(502, f"{error.get('message')!s:.1000}", DO_NOT_REPEAT)
    failure.original = event if isinstance(event.get("error"), dict) else None
    return failure
