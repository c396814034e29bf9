"""This is the answer of OpenAI's chat and text completions."""

from workergate_router.resuming.answer import NOT_TEXT, Answer
from workergate_router.resuming.events import DONE, Event
from workergate_router.resuming.seam import Seam

_PLAIN = ("role", "content")


class ChatAnswer(Answer):
    last_event = DONE

    def __init__(self) -> None:
        super().__init__()
        self._identity: Event = {}  # the fields that every chunk repeats
        self._has_role: set[int] = set()  # by the choice's index

    def read(self, event: Event) -> None:
        if event is DONE:
            self.has_ended = True
            return
        if not self.has_begun:
            self._identity = {name: event[name] for name in ("id", "created") if name in event}
        self.has_begun = True
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            self.expects_end |= "finish_reason" in choice or "object" in event
            if delta.get("role"):
                self._has_role.add(choice.get("index", 0))
            if any(value for name, value in delta.items() if name not in _PLAIN):
                self.obstacle = NOT_TEXT
            self._add_text(delta.get("content") or choice.get("text") or "")
            self.is_finished |= bool(choice.get("finish_reason"))
        self.has_usage = self.is_finished and bool(event.get("usage"))

    def splice(self, event: Event, seam: Seam) -> list[Event]:
        if event is DONE:
            return [DONE]
        event |= self._identity
        event.pop("timings", None)  # llama.cpp's, which would describe only the continuation
        if usage := event.get("usage"):
            event["usage"] = seam.whole_usage(usage)
        choices = () if self.is_finished and seam.is_muted else event.get("choices") or ()
        event["choices"] = [choice for choice in choices if self._splice_choice(choice, seam)]
        return [event] if event["choices"] or usage else []

    def _splice_choice(self, choice: Event, seam: Seam) -> bool:
        """Take out what the client has already, and return whether anything is left."""
        if (delta := choice.get("delta")) is None:
            choice["text"] = seam.new_text(choice.get("text") or "")
            return bool(choice["text"] or choice.get("finish_reason"))
        if seam.is_muted:
            delta.clear()
        if delta.get("reasoning_content") or delta.get("reasoning"):
            self._refuse_reasoning()
        if choice.get("index", 0) in self._has_role:
            delta.pop("role", None)
        if delta.get("content"):
            delta["content"] = seam.new_text(delta["content"])
        return bool(any(delta.values()) or choice.get("finish_reason"))
