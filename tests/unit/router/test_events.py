import pytest

from workergate_router.resuming.events import length_of_whole_events, split_events


@pytest.mark.parametrize(
    ("events", "rest"),
    [
        ([b"data: 1\n\n", b"event: a\ndata: 2\n\n"], b"data: 3\n"),
        ([b"data: 1\r\n\r\n", b"event: a\r\ndata: 2\r\n\r\n"], b"data: 3\r\n\r"),
        ([b"data: 1\r\n\n", b"\n\n", b": ping\r\n\r\n"], b""),
    ],
)
def test_events_end_at_an_empty_line_wherever_the_last_piece_began(events, rest):
    whole = b"".join(events)

    assert split_events(whole + rest) == events
    for start in range(len(whole)):
        assert length_of_whole_events(whole + rest, start) == len(whole)
