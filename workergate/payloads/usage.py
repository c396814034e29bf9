"""The token counts at the end of a reply, in the spellings of the engines that we know."""

import re

from msgspec import Struct

_TAIL_BYTES = 1500
_PROMPT, _CACHED, _ANSWER, _UNCACHED, _PREDICTED, _READ_BESIDE, _WRITTEN_BESIDE = range(7)
_MEANING = {
    **dict.fromkeys(b"prompt_tokens input_tokens prompt_eval_count input_length".split(), _PROMPT),
    **dict.fromkeys(b"cached_tokens cache_n".split(), _CACHED),
    **dict.fromkeys(
        b"completion_tokens output_tokens generated_tokens eval_count".split(), _ANSWER
    ),
    # llama.cpp's timings, which count only if it gives no usage
    b"prompt_n": _UNCACHED,
    b"predicted_n": _PREDICTED,
    # Anthropic's, which are not part of its input_tokens
    b"cache_read_input_tokens": _READ_BESIDE,
    b"cache_creation_input_tokens": _WRITTEN_BESIDE,
}
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_COUNT = re.compile(rb'"(%b)": ?(\d{1,9})[,}\s]' % b"|".join(_MEANING))


class Usage(Struct, gc=False):
    """None: the reply does not say, or says what is no count."""

    prompt: int | None = None  # with the cached ones
    cached: int | None = None
    answer: int | None = None


def read_usage(reply: bytes, first_piece: bytes = b"") -> Usage:
    """`reply` is a whole one, or the last events of a stream that began with `first_piece`."""
    counts: list[int | None] = [None] * 7
    tail = reply[-_TAIL_BYTES:]
    # Anthropic's stream has the prompt's count in its first event.
    if first_piece and b'"message_start"' in first_piece[:100]:
        for name, count in _COUNT.findall(first_piece, 0, _TAIL_BYTES):
            counts[_MEANING[name]] = int(count)
        counts[_ANSWER] = None
    if first_piece and (start := tail.rfind(b'"message_start"')) >= 0:  # it was cut soon after that
        tail = tail[start:].partition(b"\n")[2]
    for name, count in _COUNT.findall(tail, tail.rfind(b'"usage"')):  # -1 is taken as 0
        counts[_MEANING[name]] = int(count)
    prompt, cached, answer, uncached, predicted, read, written = counts
    if read is not None or written is not None:
        prompt, cached = (prompt or 0) + (read or 0) + (written or 0), read
    prompt = prompt or (uncached or 0) + (cached or 0) or None
    return Usage(prompt, cached, predicted if answer is None else answer)
