"""A resumable stream passes whole events on to its client, from one worker after another.

The first worker's events pass unchanged, and are read only if the stream breaks or grows long.
"""

import re
from collections.abc import Callable

import msgspec

from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.http.relay import PieceHandler
from workergate.payloads.error_text import error_text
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
_asks_for_usage = re.compile(rb'"include_usage"\s*:\s*true').search
_CALLERS_ERRORS = ("invalid_request_error", "BadRequestError", "exceed_context_size_error")


class ResumableStream:
    __slots__ = (
        *("_answer", "_held", "_path", "_payload", "_stop_reply", "_unread", "_write"),
        *("failure", "is_torn"),
    )

    def __init__(self, path: str, payload: Payload) -> None:
        self.failure: HttpError | None = None  # why the latest reply was stopped, if it was
        self.is_torn = False  # the client has part of an event
        self._path, self._payload = path, payload
        self._answer = ANSWERS[path]()
        self._held = bytearray()  # the start of an event
        self._unread = bytearray()

    @property
    def answer(self) -> Answer:
        """Return the answer, brought up to date with all that the client has got."""
        answer, unread, self._unread = self._answer, bytes(self._unread), bytearray()
        for text in split_events(unread):
            try:
                if event := decode_event(text):
                    answer.read(event)
            except _ODD_EVENT:
                answer.obstacle = "it has an event of an unknown form"
        return answer

    def ways_to_continue(self) -> list[prefills.Prefill]:
        """Return none if the request can just be repeated. Raise CannotContinueError if unsafe."""
        answer = self.answer
        if answer.obstacle:
            raise CannotContinueError(answer.obstacle)
        if not (answer.text_events or answer.is_finished):
            return []
        return prefills.prefills_for(self._path, self._payload.fields, answer.text)

    def missing_end(self) -> bytes | None:
        """Return what a broken stream lacks if that needs no engine, and otherwise None."""
        answer = self.answer
        if answer.has_ended:
            return b""
        fields = self._payload.fields
        wants_usage = _asks_for_usage(fields.get("stream_options", b""))
        lacks_usage = not answer.has_usage and (wants_usage or self._path == prefills.RESPONSES)
        if lacks_usage or not answer.is_finished or prefills.has_several_answers(fields):
            return None
        return encode_event(answer.last_event)

    def connect(
        self, write: PieceHandler, stop_reply: Callable[[], None], seam: Seam | None
    ) -> None:
        """Begin to take a worker's reply. With a `seam`, that reply is a continuation."""
        self._write, self._stop_reply, self.failure = write, stop_reply, None
        self._held.clear()
        if seam:
            self.answer.begin_splice(seam)

    def write(self, piece: bytes) -> None:
        if self._held or piece[-2:] != b"\n\n" or self.is_torn:
            piece = self._whole_events(piece)
        if self._answer.seam or self.failure or b"error" in piece or b"abort" in piece:
            piece = b"".join(map(self._inspect, split_events(piece)))
        if not piece:
            return
        self._write(piece)
        if not self._answer.seam:
            self._unread += piece
            if len(self._unread) > _MOST_UNREAD_BYTES:
                self.answer.compact()

    def flush(self) -> None:
        """Pass on the rest of a reply that has ended without the empty line of its last event."""
        if self._held and self._answer.seam:
            self.write(b"\n\n")
        elif self._held and not self.failure:
            self._write(bytes(self._held))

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
            if failure := _failure_in(event, is_continuation=bool(seam)):
                return self._fail(failure)
            if not seam:
                return text
            spliced = answer.splice(event, seam)
            for each in spliced:
                answer.read(each)
            return b"".join(map(encode_event, spliced))
        except (CannotContinueError, *_ODD_EVENT) as error:
            if not seam:
                return text
            is_known = isinstance(error, CannotContinueError)
            answer.obstacle = str(error) if is_known else "its continuation has an unknown form"
            return self._fail(HttpError(502, "a worker broke off its reply", DO_NOT_REPEAT))

    def _fail(self, failure: HttpError) -> bytes:
        self.failure = failure
        self._stop_reply()
        return b""


def _failure_in(event: Event, *, is_continuation: bool) -> HttpError | None:
    """Return the engine's failure that an event reports. A fault of the request is passed on."""
    if any(choice.get("finish_reason") == "abort" for choice in event.get("choices") or ()):
        return HttpError(502, "the engine aborted its answer", DO_NOT_REPEAT)
    error = event.get("error") or (event.get("response") or {}).get("error")
    if not (error or event.get("type") in ("error", "response.failed")):
        return None
    error = error or event
    fields = error if isinstance(error, dict) else {}
    is_callers = fields.get("type") in _CALLERS_ERRORS or fields.get("code") in range(400, 500)
    if is_callers and not is_continuation:
        return None
    return HttpError(502, error_text(msgspec.json.encode({"error": error}))[0], DO_NOT_REPEAT)
