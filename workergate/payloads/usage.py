"""The token counts at the end of a reply, in the spellings of the engines that we know."""

import re

from msgspec import Struct

_TAIL_BYTES = 1500
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_COUNT = re.compile(
    rb'"((?:prompt|completion|cached|input|output|generated)_tokens'
    rb'|(?:prompt_)?eval_count|(?:prompt|cache|predicted)_n|input_length)": ?(\d{1,9})[,}\s]'
)


class Usage(Struct, gc=False):
    """None: the reply does not say, or says what is no count."""

    prompt: int | None = None  # with the cached ones
    cached: int | None = None
    answer: int | None = None


def read_usage(reply: bytes) -> Usage:
    """`reply` is a whole one, or the last events of a stream."""
    start = max(len(reply) - _TAIL_BYTES, 0)
    found = dict(_COUNT.findall(reply, max(reply.rfind(b'"usage"', start), start)))
    if not found:
        return Usage()
    get = found.get
    cached = get(b"cached_tokens") or get(b"cache_n")
    prompt = (
        get(b"prompt_tokens")
        or get(b"input_tokens")
        or get(b"prompt_eval_count")
        or get(b"input_length")
        or int(get(b"prompt_n", 0)) + int(cached or 0)
    )
    answer = (
        get(b"completion_tokens")
        or get(b"output_tokens")
        or get(b"eval_count")
        or get(b"generated_tokens")
        or get(b"predicted_n")
    )
    return Usage(int(prompt) or None, cached and int(cached), answer and int(answer))
