"""This is the answer of OpenAI's Responses, whose closing events repeat the whole text."""

from workergate_router.resuming.answer import NOT_TEXT, Answer
from workergate_router.resuming.events import DONE, Event
from workergate_router.resuming.seam import CannotContinueError, Seam

_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ITEM_ADDED, _ITEM_DONE = "response.output_item.added", "response.output_item.done"
_PART_ADDED, _PART_DONE = "response.content_part.added", "response.content_part.done"
_TEXT_DELTA, _TEXT_DONE = "response.output_text.delta", "response.output_text.done"
_OF_ONE_MESSAGE = (_ITEM_ADDED, _PART_ADDED, _TEXT_DONE, _PART_DONE, _ITEM_DONE)  # each comes once


class ResponsesAnswer(Answer):
    """Only an answer of one message with one text can be continued."""

    last_event = DONE  # never sent: this API's stream is not finished before its last event

    def __init__(self) -> None:
        super().__init__()
        self.identity: Event = {}  # what the client was first told of its response
        self._item: Event | None = None  # the client's message
        self._sent: set[str] = set()  # the types of the client's events
        self._sequence: int | None = None
        self._has_message = False  # the client had one when the continuation began
        self._joined: str | None = None  # the id of the continuation's message that carries it on
        self._has_first_item = False

    def read(self, event: Event) -> None:
        kind = event["type"]
        if kind in _OPENINGS and not self.identity:
            kept = event["response"].keys() & {"id", "created_at", "max_output_tokens"}
            self.identity = {name: event["response"][name] for name in kept}
        elif kind == _TEXT_DELTA:
            self._add_text(event["delta"])
        elif kind in _ENDINGS:
            self.has_ended = True
        elif kind not in (*_OPENINGS, *_OF_ONE_MESSAGE, DONE["type"]) or (
            kind in (_ITEM_ADDED, _PART_ADDED) and kind in self._sent
        ):
            self.obstacle = NOT_TEXT
        elif kind == _ITEM_ADDED:
            self._item = event["item"]
            if event["item"]["type"] != "message":
                self.obstacle = NOT_TEXT
        self.has_begun = self.expects_end = True
        self.text_is_closed |= kind == _TEXT_DONE
        self._sent.add(kind)
        self._sequence = event.get("sequence_number", self._sequence)

    def begin_splice(self, seam: Seam) -> None:
        super().begin_splice(seam)
        self._has_message, self._joined, self._has_first_item = bool(self._item), None, False

    def splice(self, event: Event, seam: Seam) -> list[Event]:
        if event is DONE:
            return [DONE]
        kind = event["type"]
        if self.is_too_long and self._has_message:  # its closing events need all of its text
            raise CannotContinueError(self.obstacle)
        if kind in _ENDINGS and seam.is_muted and not seam.is_at_limit:
            event["type"] = "response.completed"
            event["response"] |= {"status": "completed", "incomplete_details": None}
        if "response" in event:
            event["response"] |= self.identity
            if usage := event["response"].get("usage"):
                event["response"]["usage"] = seam.whole_usage(usage)
        events = [event]
        if kind in _OPENINGS and kind in self._sent:
            events = []
        elif self._has_message and kind not in _OPENINGS:
            events = self._after_message(event, seam)
        return [self._numbered(each, step) for step, each in enumerate(events, 1)]

    def error_event(self, error: Event) -> Event:
        # OpenAI's client raises an exception only for an event that has `error`.
        fields = error["error"] if isinstance(error.get("error"), dict) else {}
        flat = {name: fields.get(name) for name in ("code", "message", "param")}
        return self._numbered(error | flat | {"type": "error"}, 1)

    def _after_message(self, event: Event, seam: Seam) -> list[Event]:
        """Carry the client's message on with the continuation's, and put other items after it."""
        kind, item = event["type"], event.get("item") or {}
        if kind == _ITEM_ADDED and not self._has_first_item:
            self._has_first_item = True
            self._joined = item["id"] if item["type"] == "message" else None
            if item["type"] == "reasoning":
                self._refuse_reasoning()
        if self._joined and self._joined in (event.get("item_id"), item.get("id")):
            takes_text = kind == _TEXT_DELTA and not self.text_is_closed
            if takes_text and (text := seam.new_text(event["delta"])):
                return [event | self._place() | {"delta": text}]
            if kind == _PART_ADDED and kind not in self._sent:
                return [event | self._place()]
            return self._closing() if kind == _ITEM_DONE else []
        if kind in _ENDINGS:
            output = event["response"].get("output") or []
            event["response"]["output"] = [self._whole_item(), *output[bool(self._joined) :]]
        elif "output_index" in event and not self._joined:
            event["output_index"] += 1
        return [*self._closing(), event]

    def _closing(self) -> list[Event]:
        """Return those of the message's closing events that the client does not have yet."""
        if _ITEM_DONE in self._sent:
            return []
        item, place = self._whole_item(), self._place()
        (part,) = item["content"]
        events = (
            {"type": _PART_ADDED, **place, "part": part | {"text": ""}},
            {"type": _TEXT_DONE, **place, "text": part["text"], "logprobs": []},
            {"type": _PART_DONE, **place, "part": part},
            {"type": _ITEM_DONE, "output_index": 0, "item": item},
        )
        return [event for event in events if event["type"] not in self._sent]

    def _place(self) -> Event:
        assert self._item
        return {"item_id": self._item["id"], "output_index": 0, "content_index": 0}

    def _whole_item(self) -> Event:
        assert self._item
        part = {"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}
        return self._item | {"status": "completed", "content": [part]}

    def _numbered(self, event: Event, step: int) -> Event:
        if self._sequence is None:
            return event
        return event | {"sequence_number": self._sequence + step}
