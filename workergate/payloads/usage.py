"""This module reads the token counts that a reply states, in each known engine's spelling."""

import re

from msgspec import Struct

_USAGE_KEY = b'"usage"'
LONGEST_USAGE_BYTES = 1500

_PROMPT, _CACHED, _ANSWER, _UNCACHED, _CACHE_READ, _CACHE_WRITTEN = range(6)
_MEANING = {
    **dict.fromkeys(b"prompt_tokens input_tokens prompt_eval_count input_length".split(), _PROMPT),
    **dict.fromkeys(b"cached_tokens cache_n".split(), _CACHED),
    **dict.fromkeys(
        b"completion_tokens output_tokens generated_tokens eval_count predicted_n".split(), _ANSWER
    ),
    b"prompt_n": _UNCACHED,  # llama.cpp has this in its timings.
    # Anthropic does not include these two in its input_tokens.
    b"cache_read_input_tokens": _CACHE_READ,
    b"cache_creation_input_tokens": _CACHE_WRITTEN,
}
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_COUNT = re.compile(rb'"(%b)"\s*:\s*(\d{1,9})[,}\s]' % b"|".join(_MEANING))
_FLAT = rb"[^{}]{0,%d}" % LONGEST_USAGE_BYTES
_OBJECT = rb"\{%b(?:%%b%b){0,8}\}" % (_FLAT, _FLAT)
_USAGE = re.compile(rb'"usage"\s*:\s*(%b)' % (_OBJECT % (_OBJECT % (rb"\{%b\}" % _FLAT))))


class Usage(Struct, gc=False):
    """These are the token counts that a reply states. A missing or invalid count is None."""

    prompt: int | None = None  # This includes the cached tokens.
    cached: int | None = None
    answer: int | None = None


_NOTHING = Usage()


def read_usage(reply: bytes) -> Usage:
    """Return the counts in a whole reply, or in the last events of a stream."""
    return with_native_counts(usage_object_in(reply), reply)


def usage_object_in(
    text: bytes, known: Usage | None = None, *, by_lines: bool = False
) -> Usage | None:
    """Return the largest `usage` object in the text. `known` is the one found in the text before.

    A reply may repeat its request's tools, where a client could have put a smaller one of its own.
    With `by_lines`, the text is a stream, whose last event with a `usage` is the one that counts.
    """
    best, start, at = None, 0, len(text)
    while (at := text.rfind(_USAGE_KEY, start, at)) >= 0:
        if (found := _USAGE.match(text, at)) and (usage := _counts_in(found[1])) != _NOTHING:
            best = _larger(best, usage)
            start = text.rfind(b"\n", 0, at) + 1 if by_lines and not start else start
    return best if start or known is None else _larger(best, known)


def with_native_counts(usage: Usage | None, reply: bytes) -> Usage:
    """Return `usage`, or the counts that the reply has outside a `usage` object.

    Ollama's and TGI's native routes, and llama.cpp's streams, end with such counts.
    """
    end = reply[-LONGEST_USAGE_BYTES:]
    # In Ollama's native replies, a `usage` object can only be an argument of a tool call.
    if usage is None or b'"eval_count"' in end:
        return _larger(usage, _counts_in(end))
    return usage


def _larger(first: Usage | None, second: Usage) -> Usage:
    return first if first and _computed_tokens(first) >= _computed_tokens(second) else second


def _computed_tokens(usage: Usage) -> int:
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
