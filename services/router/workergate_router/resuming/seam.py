"""The seam is where the text that the client has meets the text of a continuation."""

import math
from typing import Any

from msgspec import Struct

_PROMPT_COUNTS = ("prompt_tokens", "input_tokens")
_ANSWER_COUNTS = ("completion_tokens", "output_tokens")


class CannotContinueError(Exception):
    """The message says why going on could give a wrong answer."""


class Seam(Struct):
    prefill_tokens: int = 0  # the answer so far, which the next engine counts as prompt
    answer_tokens: int = 0  # the same text, as it counts for the client's limit and bill
    # The client has this whitespace, but the next engine was not given it: a prompt that ends in a
    # space makes a model write oddly. So the engine will probably write it again.
    whitespace: str = ""
    # The answer is at its end already. The next engine is asked only for the closing events.
    is_muted: bool = False
    is_at_limit: bool = False  # that end is the client's token limit, not the engine's own
    # The limit has room for this many events, even if the engine does not repeat the whitespace.
    events_left: float = math.inf

    def new_text(self, text: str) -> str:
        """Return what the client does not have yet of the continuation's next text."""
        while self.whitespace and text:
            if text[0] == self.whitespace[0]:
                text, self.whitespace = text[1:], self.whitespace[1:]
            else:
                self.whitespace = ""
        self.events_left -= bool(text)
        return "" if self.is_muted or self.events_left < 0 else text

    def whole_usage(self, usage: dict[str, Any]) -> dict[str, Any]:
        """Turn the continuation's usage into that of one prompt and one answer."""
        usage, prompt, answer = dict(usage), 0, 0
        for name in usage.keys() & _PROMPT_COUNTS:
            prompt = usage[name] = max(usage[name] - self.prefill_tokens, 0)
            if (details := usage.get(f"{name}_details")) and details.get("cached_tokens"):
                cached = min(details["cached_tokens"], prompt)
                usage[f"{name}_details"] = details | {"cached_tokens": cached}
        for name in usage.keys() & _ANSWER_COUNTS:
            answer = usage[name] = self.answer_tokens + (0 if self.is_muted else usage[name])
        return usage | {"total_tokens": prompt + answer} if "total_tokens" in usage else usage
