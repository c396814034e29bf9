"""The token counts that a reply states, in the spellings of the engines that we know."""

import re

from msgspec import Struct

_USAGE_KEY = b'"usage"'
LONGEST_USAGE_BYTES = 1500

_PROMPT, _CACHED, _ANSWER, _UNCACHED, _READ_BESIDE, _WRITTEN_BESIDE = range(6)
_MEANING = {
    **dict.fromkeys(b"prompt_tokens input_tokens prompt_eval_count input_length".split(), _PROMPT),
    **dict.fromkeys(b"cached_tokens cache_n".split(), _CACHED),
    **dict.fromkeys(
        b"completion_tokens output_tokens generated_tokens eval_count predicted_n".split(), _ANSWER
    ),
    b"prompt_n": _UNCACHED,  # in llama.cpp's timings
    # Anthropic's, which are not part of its input_tokens
    b"cache_read_input_tokens": _READ_BESIDE,
    b"cache_creation_input_tokens": _WRITTEN_BESIDE,
}
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_COUNT = re.compile(rb'"(%b)"\s*:\s*(\d{1,9})[,}\s]' % b"|".join(_MEANING))
_FLAT = rb"[^{}]{0,%d}" % LONGEST_USAGE_BYTES
_OBJECT = rb"\{%b(?:%%b%b){0,8}\}" % (_FLAT, _FLAT)
_USAGE = re.compile(rb'"usage"\s*:\s*(%b)' % (_OBJECT % (_OBJECT % (rb"\{%b\}" % _FLAT))))


class Usage(Struct, gc=False):
    """None: the reply does not say, or says what is no count."""

    prompt: int | None = None  # with the cached ones
    cached: int | None = None
    answer: int | None = None


def read_usage(reply: bytes) -> Usage:
    """Read a whole reply, or the last events of a stream."""
    return usage_object_in(reply) or loose_counts_in(reply)


def loose_counts_in(reply: bytes) -> Usage:
    """Ollama's and TGI's own routes, and llama.cpp's streams, end with counts but no `usage`."""
    return _counts_in(reply[-LONGEST_USAGE_BYTES:])


def usage_object_in(text: bytes, known: Usage | None = None) -> Usage | None:
    """Return the largest `usage`, wherever it stands, or `known` if that is larger.

    A stream's counts only grow. And a reply may repeat its request's tools, where a client could
    have put a smaller `usage` of its own.
    """
    at = text.find(_USAGE_KEY)
    while at >= 0:
        if found := _USAGE.match(text, at):
            usage = _counts_in(found[1])
            if _worked(usage) > (_worked(known) if known else -1):
                known = usage
        at = text.find(_USAGE_KEY, at + 1)
    return known


def _worked(usage: Usage) -> int:
    if usage.prompt is None and usage.answer is None:
        return -1
    return (usage.prompt or 0) - (usage.cached or 0) + (usage.answer or 0)


def _counts_in(text: bytes) -> Usage:
    counts: list[int | None] = [None] * 6
    for name, count in _COUNT.findall(text):
        counts[_MEANING[name]] = int(count)
    prompt, cached, answer, uncached, read, written = counts
    if read is not None or written is not None:
        prompt, cached = (prompt or 0) + (read or 0) + (written or 0), read
    prompt = prompt or (uncached or 0) + (cached or 0)
    return Usage(prompt or None, cached and min(cached, prompt), answer)
