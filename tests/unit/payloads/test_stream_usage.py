import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workergate.payloads.bounded_json import split_object
from workergate.payloads.stream_usage import UsageFilter, asking_for_usage

ASKS = {"include_usage": True}
WORD = b'data: {"choices":[{"delta":{"content":"\\"usage\\":{"}}],"usage":null}\n\n'
USAGE = b'data: {"id":"a","choices":[],"usage":{"prompt_tokens":1}}\n\n'
DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (b' \n{"stream": true}', ASKS),
        (b'{"stream": true, "stream_options": null}', ASKS),
        (b'{"stream": true, "stream_options": {"include_usage": false, "x": 1}}', ASKS | {"x": 1}),
        (b'{"stream": true, "stream_options": {"include_usage": true}}', None),
        (b'{"stream": true, "stream_options": 5}', None),
        (b'{"stream": false}', None),
    ],
)
def test_only_a_stream_that_lacks_usage_is_changed(body, options):
    changed = asking_for_usage(body, split_object(body))

    expected = options and {"stream": True, "stream_options": options}
    assert (changed and json.loads(b"".join(changed))) == expected


def filtered(pieces):
    written = []
    usage_filter = UsageFilter(written.append)
    for piece in pieces:
        usage_filter.write(piece)
    usage_filter.flush()
    assert all(written)  # an empty chunk would end the client's stream
    return b"".join(written)


@given(st.sets(st.integers(1, 200)), st.sampled_from([b"\n", b"\r\n"]))
def test_the_usage_event_is_dropped_wherever_the_stream_is_cut(cuts, line_end):
    stream = (WORD + USAGE + DONE).replace(b"\n", line_end)
    ends = [0, *sorted(cut for cut in cuts if cut < len(stream)), len(stream)]

    result = filtered(stream[start:end] for start, end in itertools.pairwise(ends))

    assert result.split() == (WORD + DONE).split()


def test_an_event_with_text_loses_only_its_usage():
    event = b'data:{"choices":[{"text":"a"}],"usage":{"prompt_tokens":1}}\n\n'

    assert filtered([event, b"data: [DONE]"]) == b'data: {"choices":[{"text":"a"}]}\n\ndata: [DONE]'
