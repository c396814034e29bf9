"""An `Answer` is what a client has got of a stream so far. Each API has a subclass."""

import abc

from workergate_router.resuming.events import Event
from workergate_router.resuming.seam import CannotContinueError, Seam

MOST_CHARACTERS = 1_000_000

NOT_TEXT = "it is inside a tool call or reasoning"


class Answer(abc.ABC):
    """It reads every event that its client gets, spliced ones too, so it can move again."""

    def __init__(self) -> None:
        self.has_begun = False
        self.obstacle = ""  # why it cannot be continued, if it cannot
        self.text_events = 0  # without those at its end that hold only whitespace
        self.is_finished = False  # the engine has said why it stopped
        self.has_usage = False
        self.has_ended = False
        self.seam: Seam | None = None  # set once its events come from a continuation
        self._parts: list[str] = []
        self._length = self._blank_events = 0

    @property
    def text(self) -> str:
        self.compact()
        return self._parts[0]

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

    def compact(self) -> None:
        """Join the text's many small strings, which take ten times its memory."""
        self._parts = ["".join(self._parts)]

    def begin_splice(self, seam: Seam) -> None:
        self.seam = seam

    def error_event(self, error: Event) -> Event:
        """Return the event for an error that is already in the API's shape."""
        return error

    def _add_text(self, text: str) -> None:
        if not text:
            return
        self._length += len(text)
        if self._length > MOST_CHARACTERS:
            self.obstacle = f"it has over {MOST_CHARACTERS:,} characters"
        if self.obstacle and not self.seam:  # a spliced stream may need its text for its end
            self._parts.clear()
            return
        self._parts.append(text)
        self._blank_events += 1
        if not text.isspace():
            self.text_events, self._blank_events = self.text_events + self._blank_events, 0

    def _refuse_reasoning(self) -> None:
        """Stop a continuation that begins to reason, which shows that it has begun a new turn."""
        if self.seam and self.seam.answer_tokens:
            raise CannotContinueError("the next engine began a new answer")
