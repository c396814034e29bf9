"""This is the answer of Anthropic's Messages. It may also be continued by a chat completion."""

from workergate_router.resuming.answer import NOT_TEXT, Answer
from workergate_router.resuming.events import DONE, Event
from workergate_router.resuming.seam import Seam

_THINKING = ("thinking", "redacted_thinking")


class MessagesAnswer(Answer):
    def __init__(self) -> None:
        super().__init__()
        self._index = -1  # of the client's last content block
        self._is_open = False  # that block has not stopped
        self._offset: int | None = None  # from the continuation's block numbers to the client's
        self._has_input_tokens = False
        self._stop: Event = {}  # why a chat completion has stopped, in this API's words

    @property
    def last_event(self) -> Event:
        return {"type": "message_stop"}

    def read(self, event: Event) -> None:
        match event["type"]:
            case "message_start":
                self.has_begun = self.expects_end = True
                self._has_input_tokens = any(event["message"].get("usage", {}).values())
            case "content_block_start":
                self._index, self._is_open, self.text_is_closed = event["index"], True, False
                if event["content_block"]["type"] != "text":
                    self.obstacle = NOT_TEXT
                self._add_text(event["content_block"].get("text", ""))
            case "content_block_delta":
                self._add_text(event["delta"].get("text", ""))
            case "content_block_stop":
                self._is_open, self.text_is_closed = False, True
            case "message_delta":
                self.is_finished = self.has_usage = True
            case "message_stop":
                self.has_ended = True

    def begin_splice(self, seam: Seam) -> None:
        super().begin_splice(seam)
        self._offset = None

    def splice(self, event: Event, seam: Seam) -> list[Event]:
        if event is DONE or "choices" in event:
            return self._from_chat(event, seam)
        match event["type"]:
            case "message_start" if self.has_begun:
                return []
            case "content_block_start" | "content_block_stop" if seam.is_muted:
                return []
            case "content_block_start" if self._offset is None:
                return self._first_block(event)
            case "message_delta":
                return self._ending(event["delta"], event.get("usage") or {}, seam)
            case "content_block_delta" if "text" in event["delta"]:
                event["delta"]["text"] = seam.new_text(event["delta"]["text"])
                if not event["delta"]["text"]:
                    return []
        if "index" in event:
            event["index"] += self._offset or 0
        return [event]

    def _first_block(self, event: Event) -> list[Event]:
        """Join the continuation's first block to the open one if both are text."""
        kind = event["content_block"]["type"]
        if kind in _THINKING:
            self._refuse_reasoning()
        joins = self._is_open and kind == "text"
        self._offset = self._index + (not joins) - event["index"]
        return [] if joins else [*self._closing(), event | {"index": self._index + 1}]

    def _closing(self) -> list[Event]:
        return [{"type": "content_block_stop", "index": self._index}] if self._is_open else []

    def _ending(self, delta: Event, usage: Event, seam: Seam) -> list[Event]:
        usage = seam.whole_usage(usage)
        if seam.is_muted:
            delta = _stop_of("length" if seam.is_at_limit else "stop", None)
        if self._has_input_tokens:  # the client has the exact counts of its own prompt
            usage = {"output_tokens": usage.get("output_tokens", seam.answer_tokens)}
        return [*self._closing(), {"type": "message_delta", "delta": delta, "usage": usage}]

    def _from_chat(self, chunk: Event, seam: Seam) -> list[Event]:
        if chunk is DONE:
            ending = [] if self.is_finished else self._ending(self._stop, {}, seam)
            return [*ending, self.last_event]
        for choice in chunk["choices"][:1]:
            delta = choice.get("delta") or {}
            if delta.get("reasoning_content") or delta.get("reasoning"):
                self._refuse_reasoning()
            if reason := choice.get("finish_reason"):
                self._stop = _stop_of(reason, choice.get("stop_reason"))
            return self._text_events(seam.new_text(delta.get("content") or ""))
        if not (usage := chunk.get("usage")):
            return []
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
        }
        return self._ending(self._stop, counts, seam)

    def _text_events(self, text: str) -> list[Event]:
        index, empty = self._index + (not self._is_open), {"type": "text", "text": ""}
        start = {"type": "content_block_start", "index": index, "content_block": empty}
        delta = {"type": "text_delta", "text": text}
        added = {"type": "content_block_delta", "index": index, "delta": delta}
        if not text:
            return []
        return [added] if self._is_open else [start, added]


def _stop_of(finish_reason: str, matched: object) -> Event:
    if isinstance(matched, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    reason = "max_tokens" if finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}
