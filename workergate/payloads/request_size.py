"""The size of a payload's prompt and the number of its answers, found without decoding the text."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec

from workergate.payloads.payload import first_number

_MOST_ANSWERS = 4096
_QUOTE = ord('"')
_LONGEST_COUNTED_LIST_BYTES = 1_000_000
# OpenAI's parts are `image_url` and the like, and Anthropic's have a `source`.
_ADDRESS = (
    rb'(?:(?:image|video|audio|file)_url|source)"\s*:\s*(?:\{[^{}]{0,100}"url"\s*:\s*)?'
    rb'"(?:https?|file):'
)
_DATA_URL = rb'(?i:data:[^",]{0,100};base64,)'
# Base64 may be broken into lines, and JSON may escape its slashes and plus signs.
_DIGIT, _BREAK = rb"(?:[\w+/-]|\\/|\\u002[bBfF])", rb"(?:\\[nrt]| )"
_BASE64 = rb"%b{0,16}(?:%b{1024}|(?:%b{48,256}%b{1,16}){12})" % (_BREAK, _DIGIT, _DIGIT, _BREAK)
_MAY_BE_BASE64 = rb"(?=[\\nrt ]{0,32}[\w+/\\-]{48})"  # far quicker to rule out
_NOT_A_MESSAGE = rb'(?<!"text":")(?<!"text": ")(?<!"content":")(?<!"content": ")'
# A picture, a recording or a film.
_FILE = re.compile(
    rb'"(?:(%b)|(?=%b|%b%b)%b)[^"]*'
    % (_ADDRESS, _DATA_URL, _MAY_BE_BASE64, _BASE64, _NOT_A_MESSAGE)
)
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class TokenSpec(Protocol):
    """A route's `tokens`, as its profile has them or its worker offers them."""

    @property
    def prompt(self) -> Sequence[str]: ...

    @property
    def copies(self) -> Sequence[str]: ...

    @property
    def answers(self) -> bool: ...

    @property
    def usage_of_one(self) -> bool: ...


class Size(msgspec.Struct, gc=False):
    text_bytes: int
    files: int
    answers: float  # how many the engine has to write
    limit: float  # the most tokens in each; infinite if the payload names none
    prompts: int = 1
    has_links: bool = False  # the engine has to download some of the files


def size_of(fields: Mapping[str, msgspec.Raw], spec: TokenSpec, limit: float | None = None) -> Size:
    size = Size(0, 0, 0, 0)
    for name in spec.prompt:
        if (raw := fields.get(name)) is None:
            continue
        size.text_bytes += len(raw)
        if memoryview(raw)[0] == _QUOTE:  # a lone string is all text
            continue
        for file in _FILE.finditer(raw):
            size.text_bytes -= file.end() - file.start()
            size.files += 1
            size.has_links |= bool(file[1])
        if name == spec.prompt[0]:  # a list in a later field, such as `images`, belongs to it
            size.prompts = _count_prompts(raw)
    if spec.answers:
        copies = 1.0
        for path in spec.copies:
            if path in fields or "." in path:
                copies = max(copies, first_number(fields, (path,)) or 1)
        answers = size.prompts * copies
        size.answers = answers if answers < _MOST_ANSWERS else _MOST_ANSWERS
        size.limit = limit or math.inf  # to Ollama, 0 is no limit
    return size


def _count_prompts(raw: msgspec.Raw) -> int:
    """A list of messages or of token numbers is one prompt."""
    if len(raw) <= _LONGEST_COUNTED_LIST_BYTES and _LIST_OF_PROMPTS.match(raw):
        with suppress(ValueError, RecursionError):
            return len(_decode_list(raw))
    return 1
