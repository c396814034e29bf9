"""This module finds the size of a prompt and the number of answers, without decoding the text."""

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
# This matches a link to a file. OpenAI's are in `image_url` and the like, and Anthropic's are in
# `source`.
_ADDRESS = (
    rb'(?:(?:image|video|audio|file)_url|source)"\s*:\s*(?:\{[^{}]{0,100}"url"\s*:\s*)?'
    rb'"(?:https?|file):'
)
_DATA_URL = rb'(?i:data:[^",]{0,100};base64,)'
# Base64 may be broken into lines, and JSON may escape its slashes and plus signs.
_DIGIT, _BREAK = rb"(?:[\w+/-]|\\/|\\u002[bBfF])", rb"(?:\\[nrt]| )"
_BASE64 = rb"%b{0,16}(?:%b{1024}|(?:%b{48,256}%b{1,16}){12})" % (_BREAK, _DIGIT, _DIGIT, _BREAK)
# This cheap test rules out most text before _BASE64 is tried.
_MAY_BE_BASE64 = rb"(?=[\\nrt ]{0,32}[\w+/\\-]{48})"
_NOT_A_MESSAGE = rb'(?<!"text":")(?<!"text": ")(?<!"content":")(?<!"content": ")'
# This matches an image, a recording or a video, whether it is linked or inline.
_FILE = re.compile(
    rb'"(?:(%b)|(?=%b|%b%b)%b)[^"]*'
    % (_ADDRESS, _DATA_URL, _MAY_BE_BASE64, _BASE64, _NOT_A_MESSAGE)
)
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')
_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode


class TokenSpec(Protocol):
    """This is a route's `tokens` section, from a profile or from a worker's report."""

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
    answers: float  # This is how many answers the engine has to decode.
    limit: float  # This is each answer's token limit, or infinity if the payload has none.
    prompts: int = 1
    has_links: bool = False  # This is true if the engine has to download some of the files.


def size_of(fields: Mapping[str, msgspec.Raw], spec: TokenSpec, limit: float | None = None) -> Size:
    size = Size(0, 0, 0, 0)
    for name in spec.prompt:
        if (raw := fields.get(name)) is None:
            continue
        size.text_bytes += len(raw)
        if memoryview(raw)[0] == _QUOTE:  # A plain string holds no files.
            continue
        for file in _FILE.finditer(raw):
            size.text_bytes -= file.end() - file.start()
            size.files += 1
            size.has_links |= bool(file[1])
    size.prompts, size.answers = count_prompts_and_answers(fields, spec)
    if spec.answers:
        size.limit = limit or math.inf  # Ollama takes 0 to mean no limit.
    return size


def count_prompts_and_answers(
    fields: Mapping[str, msgspec.Raw], spec: TokenSpec
) -> tuple[int, float]:
    # Only the first field can list several prompts. A later list, such as `images`, is part of one.
    first = fields.get(spec.prompt[0]) if spec.prompt else None
    prompts = 1 if first is None else _count_prompts(first)
    if not spec.answers:
        return prompts, 0
    copies = 1.0
    for path in spec.copies:
        if path in fields or "." in path:
            copies = max(copies, first_number(fields, (path,)) or 1)
    answers = prompts * copies
    return prompts, answers if answers < _MOST_ANSWERS else _MOST_ANSWERS


def _count_prompts(raw: msgspec.Raw) -> int:
    """Return the number of prompts in a field. A list of messages or token ids is one prompt."""
    if len(raw) <= _LONGEST_COUNTED_LIST_BYTES and _LIST_OF_PROMPTS.match(raw):
        with suppress(ValueError, RecursionError):
            return len(_decode_list(raw))
    return 1
