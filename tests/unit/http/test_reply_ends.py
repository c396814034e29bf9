import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workergate.payloads.reply_ends import end_check

SAMPLES = Path(__file__).parents[2] / "samples"
EVENTS = "text/event-stream"
FINISHED = 'data: {"choices": [{"finish_reason": "stop"}]}'
TEXTS = st.text('\\"{}[]aé\n')
VALUES = st.recursive(TEXTS | st.none(), lambda v: st.lists(v) | st.dictionaries(TEXTS, v))


def is_whole(content_type, reply, piece_bytes=7):
    check = end_check(content_type)
    for start in range(0, len(reply), piece_bytes):
        check.read(reply[start : start + piece_bytes])
    return check.is_whole


@given(st.dictionaries(TEXTS, VALUES, max_size=3), st.integers(1, 50), st.data())
def test_json_is_whole_only_with_its_last_byte(value, piece_bytes, data):
    reply = json.dumps(value, ensure_ascii=False).encode()
    cut = reply[: data.draw(st.integers(0, len(reply) - 1))]

    assert is_whole("application/json; charset=utf-8", reply, piece_bytes)
    assert not is_whole("application/json", cut, piece_bytes)
    assert not is_whole("application/x-ndjson", reply + b"\n" + reply[:-1], piece_bytes)


def test_a_real_stream_is_not_whole_before_its_answer_has_finished():
    reply = (SAMPLES / "llama-chat-stream.sse").read_bytes()
    finish = reply.index(b'"finish_reason":"')

    assert is_whole(EVENTS, reply)
    assert not any(is_whole(EVENTS, reply[:end], 100) for end in range(finish))


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ('{"choices": [{"text": "\\ndata: [DONE]", "finish_reason": null}]}', "[DONE]"),
        ('{"object": "text_completion"}', '{"choices": [{"finish_reason": "stop"}]}'),
        ('{"object": "text_completion"}', '{"error": {"message": "no"}}'),
        ('{"type": "message_start"}', '{"type": "message_stop"}'),
        ('{"type":"response.created"}', f'{{"type":"response.completed","a":"{"a" * 9000}"}}'),
    ],
    ids=["done", "finish_reason", "error", "Messages", "Responses"],
)
def test_a_stream_of_a_known_api_needs_its_last_event(first, last):
    reply = f"data: {first}\r\n\r\ndata: {last}\r\n\r\n".encode()

    assert is_whole(EVENTS, reply)
    assert not is_whole(EVENTS, reply[:-5])
    assert not is_whole(EVENTS, f"data: {first}\n\n".encode())


def test_any_other_stream_needs_only_a_whole_line():
    assert [is_whole(EVENTS, reply) for reply in (b"data: a\n\n", b"data: a")] == [True, False]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([FINISHED, 'data: {"choices": [], "usage": {}}'], True),
        ([FINISHED, "event: done"], True),
        ([FINISHED, 'data: {"choices": [{"index": 1, "finish_reason": null}]}'], False),
        (['data: {"question": "q", "choices": ["a"]}'], True),
        ([": ping"], False),
    ],
)
def test_a_stream_without_a_last_event_is_judged_by_its_last_choice(events, expected):
    assert is_whole(EVENTS, "".join(f"{event}\n\n" for event in events).encode()) is expected
