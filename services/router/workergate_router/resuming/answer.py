"""An `Answer` is what a client has got of a stream so far. Each API has a subclass."""

import abc

from workergate_router.resuming.events import Event
from workergate_router.resuming.seam import CannotContinueError, Seam

MOST_CHARACTERS = 1_000_000
_MOST_PARTS = 1000  # so many small strings take ten times the memory of their text

NOT_TEXT = "it has a tool call or reasoning"


class Answer(abc.ABC):
    """It reads every event that its client gets, spliced ones too, so it can move again."""

    def __init__(self) -> None:
        self.has_begun = False
        self.obstacle = ""  # why it cannot be continued, if it cannot
        self.text_events = 0  # up to the last one that holds more than whitespace
        self.blank_events = 0  # after that one
        self.expects_end = False  # its events are of a kind that says when the answer is whole
        self.text_is_closed = False  # only a tool call could still follow
        self.is_finished = False  # the engine has said why it stopped
        self.has_usage = False
        self.has_ended = False
        self.seam: Seam | None = None  # set once its events come from a continuation
        self._parts: list[str] = []
        self._length = 0

    @property
    def text(self) -> str:
        self._parts = ["".join(self._parts)]
        return self._parts[0]

    @property
    def is_too_long(self) -> bool:
        return self._length > MOST_CHARACTERS

    @property
    @abc.abstractmethod
    def last_event(self) -> Event:
        """Return the event that ends a finished stream."""

    @abc.abstractmethod
    def read(self, event: Event) -> None:
        """Take in an event that the client gets."""

    @abc.abstractmethod
    def splice(self, event: Event, seam: Seam) -> list[Event]:
        """Return what the client gets for a continuation's event. May raise CannotContinueError."""

    def begin_splice(self, seam: Seam) -> None:
        self.seam = seam

    def error_event(self, error: Event) -> Event:
        """Return the event for an error that is already in the API's shape."""
        return error

    def _add_text(self, text: str) -> None:
        if not text:
            return
        self._length += len(text)
        if self.is_too_long:
            self.obstacle, self._parts = f"it has over {MOST_CHARACTERS:,} characters", []
            return
        self._parts = [self.text] if len(self._parts) > _MOST_PARTS else self._parts
        self._parts.append(text)
        self.blank_events += 1
        if not text.isspace():
            self.text_events, self.blank_events = self.text_events + self.blank_events, 0

    def _refuse_reasoning(self) -> None:
        """Stop a continuation that begins to reason, which shows that it has begun a new turn."""
        if self.seam and self.seam.answer_tokens:
            raise CannotContinueError("the next engine began a new answer")
