"""Large JSON is read in other ways than small JSON, and gives what Python's `json` gives."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workergate.errors import PayloadError
from workergate.hooks import Payload
from workergate.payloads.bounded_json import (
    PIECE_BYTES,
    SMALL_BYTES,
    split_array,
    split_object,
    text_pieces,
)

PADDING = " " * SMALL_BYTES
texts = st.text() | st.sampled_from(["\ud83d", "NaN", "\\ud", '",', "-Infinity"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)
layouts = st.sampled_from([(",", ":"), (", ", ": "), (" \r\n,\t", " : ")])


@given(st.dictionaries(texts, values, max_size=4), layouts)
def test_a_large_object_is_split_into_its_fields_as_written(fields, layout):
    found = split_object(f" {json.dumps(fields, separators=layout)}{PADDING}".encode())

    written = {name: json.dumps(value, separators=layout) for name, value in fields.items()}
    assert {name: bytes(raw).decode() for name, raw in found.items()} == written


@given(st.lists(values, max_size=5), layouts, st.sampled_from(["", PADDING]))
def test_an_array_gives_its_first_items_as_written(items, layout, padding):
    found = split_array(f"[{padding}{json.dumps(items, separators=layout)[1:]}".encode(), 3)

    written = [json.dumps(item, separators=layout) for item in items[:3]]
    assert [bytes(raw).decode() for raw in found] == written


@given(st.integers(0, 40), st.integers(0, 3), st.text('{}[]",:\\ 1a', max_size=3))
def test_a_damaged_large_object_is_refused_just_when_it_is_no_json(start, length, inserted):
    whole = '{"a": [1, {"b": "c"}], "d":2 ,"e": "f"}'
    text = whole[:start] + inserted + whole[start + length :] + PADDING
    try:
        expected = msgspec.json.decode(text, type=dict)
    except ValueError:
        with pytest.raises(msgspec.DecodeError):
            split_object(text.encode())
    else:
        assert dict(Payload(msgspec.Raw(text))) == expected


@pytest.mark.parametrize("shift", range(30))
@pytest.mark.parametrize("escapes", [False, True])
def test_no_character_is_lost_where_a_text_is_cut_into_pieces(escapes, shift):
    text = "a" * (PIECE_BYTES - shift) + 'é\N{GRINNING FACE}\\\\u"\n€' * 20_000

    pieces = list(text_pieces(json.dumps(text, ensure_ascii=escapes).encode()))

    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= PIECE_BYTES


def test_a_hook_cannot_decode_millions_of_values():
    payload = Payload(msgspec.Raw(b'{"n":[%b0]}' % (b"[]," * 1_000_001)))

    with pytest.raises(PayloadError, match=r"n cannot be read: .* more than 2,000,000 values"):
        payload["n"]
