"""This module counts a request's tokens as its reply passes through the proxy or the gateway.

A count is the engine's own wherever the reply has one. Any other is marked as an estimate.
"""

from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from workergate.payloads.reply_errors import END_OF_EVENTS, event_delimiter
from workergate.payloads.request_size import Size
from workergate.payloads.usage import (
    LONGEST_USAGE_BYTES,
    Usage,
    read_usage,
    usage_object_in,
    with_native_counts,
)

_FILE_TOKENS = 800  # An image or a recording is taken to be this many tokens.
_OPENING_EVENT = b'"message_start"'  # Anthropic's first event has the prompt's count.
_TGI_PROMPT, _TGI_ANSWER = "x-prompt-tokens", "x-generated-tokens"


class TokenRates(Struct, frozen=True):
    """A worker learns these rates from its engine, to estimate replies that state no counts."""

    per_byte: float = 0.25  # This is the number of tokens in a byte of a prompt.
    per_event: float = 1.0
    per_answer: float = 0.0  # It is 0 until an answer has been seen.

    def prompt_tokens(self, size: Size) -> float:
        return size.text_bytes * self.per_byte + size.files * _FILE_TOKENS


class Counts(Struct, gc=False):
    prompt: float  # This includes the cached tokens.
    cached: int | None
    answer: float
    prompt_is_estimate: bool
    answer_is_estimate: bool


def stated_counts(usage: Usage | None) -> Counts | None:
    if usage is None:
        return None
    return Counts(usage.prompt or 0, usage.cached, usage.answer or 0, False, False)


class ReplyStats(Struct, kw_only=True, gc=False):
    """This tracks what a reply has delivered so far, and keeps only a few pieces of it."""

    streams: bool = False  # This is true if the reply is a stream of events or lines.
    events: int = 0
    pieces: Sequence[bytes] = ()  # These are the whole reply, or its last pieces.
    _mark: bytes = b""
    _headers: Sequence[tuple[str, str]] = ()
    _is_json: bool = False
    _opening: bytes = b""
    _unfinished: bytes = b""  # This is the end of the previous piece, if it stopped in mid-line.
    _usage: Usage | None = None  # This is the usage in earlier pieces, which may have been dropped.

    def record_whole(
        self, content_type: str, headers: Sequence[tuple[str, str]], body: bytes
    ) -> None:
        self.begin(content_type, headers, (body,))
        if self.streams:
            self.record(body)

    def begin(
        self,
        content_type: str,
        headers: Sequence[tuple[str, str]],
        pieces: deque[bytes] | tuple[bytes],
    ) -> None:
        """Start a reply. The caller must add each piece to `pieces` and then call `record`."""
        self._mark = mark = event_delimiter(content_type)
        self.streams, self._headers, self.pieces = bool(mark), headers, pieces
        self._is_json = self.streams or "json" in content_type

    def record(self, piece: bytes) -> None:
        if self.streams:
            if self.events < 2 and len(self._opening) < LONGEST_USAGE_BYTES:
                self._opening += piece[:LONGEST_USAGE_BYTES]
            self.events += piece.count(self._mark)
            if not self._unfinished and piece.endswith(b"\n"):
                return  # The events are short, so the pieces that are kept will hold the usage.
        if self._is_json:
            text = (self._unfinished or b"\n") + piece
            self._usage = self._usage_in(self._without_opening(text))
            has_ended = self.streams and piece.endswith(b"\n")
            self._unfinished = b"" if has_ended else text[-LONGEST_USAGE_BYTES:]

    def usage_object(self) -> Usage | None:
        return self._usage_in(self._tail())

    def usage(self) -> Usage:
        """Return the counts that the engine stated, in `usage`, other fields or headers."""
        usage = with_native_counts(self._usage_in(tail := self._tail()), tail)
        if usage.prompt is None and _OPENING_EVENT in self._opening:
            opening = read_usage(self._opening.partition(_OPENING_EVENT)[2].partition(b"\n")[0])
            usage.prompt, usage.cached = opening.prompt, opening.cached
        if usage.prompt is None and not self.streams:
            stated = {name.lower(): value for name, value in self._headers if value.isdecimal()}
            if _TGI_PROMPT in stated and _TGI_ANSWER in stated:
                return Usage(int(stated[_TGI_PROMPT][:9]), None, int(stated[_TGI_ANSWER][:9]))
        return usage

    def counts(
        self,
        usage: Usage,
        size: Size,
        rates: TokenRates,
        *,
        counts_one_answer: bool,
        assumed_answer: float,
    ) -> Counts:
        """Return the counts in `usage`, with estimates for those that it lacks.

        `counts_one_answer` means that the engine counts only one of several answers.
        `assumed_answer` is the answer's length to assume if the reply has neither a count nor
        events.
        """
        prompt, cached = usage.prompt, usage.cached
        is_partial = counts_one_answer and size.answers > 1
        if prompt is None or (is_partial and size.prompts > 1):
            counts = Counts(rates.prompt_tokens(size), None, 0, True, True)
        else:
            counts = Counts(prompt, cached, 0, False, True)
        if not size.answers or (usage.answer is not None and not is_partial):
            counts.answer, counts.answer_is_estimate = usage.answer or 0, False
        elif self.streams:
            counts.answer = min(self.token_events * rates.per_event, size.answers * size.limit)
        else:
            counts.answer = assumed_answer if usage.answer is None else usage.answer * size.answers
        return counts

    def billed_counts(
        self, usage: Usage, size: Size, rates: TokenRates, *, counts_one_answer: bool, context: int
    ) -> Counts:
        """Return the counts for a team's bill. `context` is the model's length, or 0."""
        assumed = size.answers * min(rates.per_answer, size.limit) if self.pieces else 0
        counts = self.counts(
            usage, size, rates, counts_one_answer=counts_one_answer, assumed_answer=assumed
        )
        if counts.prompt_is_estimate and context:
            counts.prompt = min(counts.prompt, context * size.prompts)
        return counts

    @property
    def token_events(self) -> int:
        return self.events - (bool(self.pieces) and self.pieces[-1].endswith(END_OF_EVENTS))

    def _usage_in(self, text: bytes) -> Usage | None:
        return usage_object_in(text, self._usage, by_lines=self.streams)

    def _tail(self) -> bytes:
        return self._without_opening(b"".join(self.pieces))

    def _without_opening(self, text: bytes) -> bytes:
        """Return the text without Anthropic's opening event, whose counts are preliminary."""
        if self.streams and (at := text.find(_OPENING_EVENT, 0, 100)) >= 0:
            return text[at:].partition(b"\n")[2]
        return text
