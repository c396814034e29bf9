"""A payload's prompt and its limits, found without decoding or tokenizing the text."""

import copy
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from workergate.hooks import Payload
from workergate.payloads.payload import first_number
from workergate.profiles.schema import FirstOf, Route

_MOST_ANSWERS = 4096
_QUOTE = ord('"')
_LONGEST_COUNTED_LIST_BYTES = 1_000_000
# A picture, a recording or a film: its address, its data URL, or a string that begins like base64.
_FILE = re.compile(
    rb'"(?:(?:image_)?url": ?"(?:https?|file):|data:[^", ]{0,100};base64,'
    rb'|(?=[A-Za-z0-9+/\\]{1024})(?![^"]{0,1024}\\[^/]))[^"]*'  # JSON may escape its slashes
)
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class Size(msgspec.Struct, gc=False):
    text_bytes: int
    pictures: int
    answers: float  # how many the engine has to write
    limit: float  # the most tokens in each; infinite if the payload names none
    prompts: int = 1


class TokenFields:
    def __init__(self, route: Route) -> None:
        assert route.tokens
        self._spec = spec = route.tokens
        formula = route.workload.first_of if isinstance(route.workload, FirstOf) else ()
        self._limit = formula if spec.limit is None else spec.limit
        self.answers = spec.answers
        self._holding_copies = frozenset(path.partition(".")[0] for path in spec.copies)

    def size_of(self, payload: Payload, asked: float | None) -> Size:
        """`asked` is the number that the workload formula found."""
        spec, fields = self._spec, payload.fields
        text_bytes, pictures, prompts = 0, 0, 1
        for name in spec.prompt:
            if (raw := fields.get(name)) is None:
                continue
            if memoryview(raw)[0] == _QUOTE:  # a lone string is all text
                text_bytes += len(raw)
                continue
            text, files = measure_prompt(raw)
            text_bytes, pictures = text_bytes + text, pictures + files
            if name == spec.prompt[0]:  # a list in a later field, such as `images`, belongs to it
                prompts = _count_prompts(raw)
        if not spec.answers:
            return Size(text_bytes, pictures, 0, 0)
        limit = asked if spec.limit is None else first_number(payload, spec.limit)
        answers: float = prompts
        if not self._holding_copies.isdisjoint(fields):
            answers *= max(1, *(first_number(payload, (path,)) or 1 for path in spec.copies))
        if answers > _MOST_ANSWERS:
            answers = _MOST_ANSWERS
        # To Ollama, 0 is no limit.
        return Size(text_bytes, pictures, answers, limit or math.inf, prompts)

    def rewritten(
        self, sample: Mapping[str, Any], prompt: str, limit: int, **beside_limit: Any
    ) -> dict[str, Any] | None:
        """A benchmark payload with another prompt and limit. None if it lacks either."""
        inner = sample["input"] if isinstance(sample.get("input"), dict) else sample
        payload = copy.deepcopy(dict(inner))
        name = next((name for name in self._spec.prompt if name in payload), None)
        if name is None:
            return None
        payload[name] = _shaped_like(payload[name], prompt)
        for path in self._limit:
            *parents, last = path.split(".")
            section = payload
            for parent in parents:
                section = section.get(parent) or {}
            if last in section:
                section |= {last: limit, **beside_limit}
                return payload
        return None


def measure_prompt(raw: msgspec.Raw) -> tuple[int, int]:
    """The bytes of text in a field, and the number of files in it."""
    text_bytes, files = len(raw), 0
    if memoryview(raw)[0] != _QUOTE:  # a lone string is all text
        for file in _FILE.finditer(raw):
            text_bytes -= file.end() - file.start()
            files += 1
    return text_bytes, files


def _count_prompts(raw: msgspec.Raw) -> int:
    """A list of messages or of token numbers is one prompt."""
    if len(raw) <= _LONGEST_COUNTED_LIST_BYTES and _LIST_OF_PROMPTS.match(raw):
        with suppress(ValueError, RecursionError):
            return len(_decode_list(raw))
    return 1


def _shaped_like(example: Any, text: str) -> Any:
    if isinstance(example, list) and example:
        return [_shaped_like(example[0], text)]
    return {"role": "user", "content": text} if isinstance(example, dict) else text
