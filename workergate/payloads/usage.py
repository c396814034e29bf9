"""The token counts at the end of a reply, in the spellings of the engines that we know."""

import re

from msgspec import Struct

_TAIL_BYTES = 1500
_PROMPT, _CACHED, _ANSWER, _UNCACHED, _PREDICTED = range(5)
_MEANING = {
    **dict.fromkeys(b"prompt_tokens input_tokens prompt_eval_count input_length".split(), _PROMPT),
    **dict.fromkeys(b"cached_tokens cache_n".split(), _CACHED),
    **dict.fromkeys(
        b"completion_tokens output_tokens generated_tokens eval_count".split(), _ANSWER
    ),
    # llama.cpp's timings, which count only if it gives no usage
    b"prompt_n": _UNCACHED,
    b"predicted_n": _PREDICTED,
}
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_COUNT = re.compile(rb'"(%b)": ?(\d{1,9})[,}\s]' % b"|".join(_MEANING))


class Usage(Struct, gc=False):
    """None: the reply does not say, or says what is no count."""

    prompt: int | None = None  # with the cached ones
    cached: int | None = None
    answer: int | None = None


def read_usage(reply: bytes) -> Usage:
    """`reply` is a whole one, or the last events of a stream."""
    tail = reply[-_TAIL_BYTES:]
    counts: list[int | None] = [None] * 5
    for name, count in _COUNT.findall(tail, tail.rfind(b'"usage"')):  # -1 is taken as 0
        counts[_MEANING[name]] = int(count)
    prompt, cached, answer, uncached, predicted = counts
    prompt = prompt or (uncached or 0) + (cached or 0) or None
    return Usage(prompt, cached, predicted if answer is None else answer)
