import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workergate_bencher.engine.log_reader import Cursor, LogLine, LogMarker, LogReader, find_lines

MARKERS = {
    LogMarker.READY: ["READY"],
    LogMarker.ERROR: ["Traceback"],
    LogMarker.FATAL: ["READY_TIMEOUT"],
}
SMALL_PIECE = 256


def drain(reader):
    found = []
    while (lines := reader.read()) is not None:
        found += lines
    return found


def texts(reader):
    return [line.text for line in drain(reader)]


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "model.log").touch()
    return tmp_path / "model.log"


@pytest.fixture
def reader(log):
    opened = LogReader(log, MARKERS, Cursor(), SMALL_PIECE)
    yield opened
    opened.close()


@pytest.mark.parametrize(
    ("piece", "expected"),
    [
        (b"a\nnow READY\r\nb\n", LogLine(LogMarker.READY, "now READY")),
        (b"10%\r50%\rREADY\r", LogLine(LogMarker.READY, "READY")),
        (b"\x1b[1;32mRE\x1b[0mADY\n", LogLine(LogMarker.READY, "READY")),
        (b"\xff\xfe Traceback\n", LogLine(LogMarker.ERROR, "\ufffd\ufffd Traceback")),
        (b"READY_TIMEOUT\n", LogLine(LogMarker.FATAL, "READY_TIMEOUT")),
    ],
)
def test_marked_line_is_found_as_a_person_would_read_it(piece, expected):
    assert find_lines(piece, MARKERS) == [expected]


def test_half_written_line_is_not_judged_until_its_writer_pauses(log, reader):
    append(log, b"READY")
    assert drain(reader) == []
    append(log, b"_TIMEOUT")
    assert drain(reader) == []
    assert drain(reader) == [LogLine(LogMarker.FATAL, "READY_TIMEOUT")]
    append(log, b"\n")
    assert drain(reader) == []


def test_truncated_log_is_read_from_its_start_even_if_it_has_grown_back(log, reader):
    log.write_bytes(b"READY 1\n")
    drain(reader)
    log.write_bytes(b"READY 2\n" + b"more than before\n" * 5)

    assert texts(reader) == ["READY 2"]


def test_rotated_log_is_read_to_its_end_before_the_new_one(log, reader):
    drain(reader)
    append(log, b"Traceback old\nREADY unfinished")
    log.rename(log.with_suffix(".old"))
    log.write_bytes(b"READY new\n")

    assert texts(reader) == ["Traceback old", "READY unfinished", "READY new"]


@given(before=st.integers(0, 5 * SMALL_PIECE), after=st.integers(0, 5 * SMALL_PIECE))
def test_marker_anywhere_in_an_endless_line_is_found_once(before, after):
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "model.log")
        log.write_bytes(b"x" * before + b"Traceback" + b"y" * after + b"\n")
        reader = LogReader(log, MARKERS, Cursor(), SMALL_PIECE)
        marks = [line.marker for line in drain(reader)]
        reader.close()

    assert marks == [LogMarker.ERROR]


noise = st.binary(max_size=40).map(lambda junk: junk.translate(None, b"RT\r\n\x1b"))
lines = st.tuples(
    noise,
    st.sampled_from([None, b"READY", b"Traceback", b"Trace\x1b[31mback"]),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.integers(0, 60),
    st.sampled_from(["nothing", "read", "restart", "truncate", "rotate"]),
)


@given(st.lists(lines, max_size=30))
def test_every_marked_line_is_found_once_and_in_order_whatever_happens_to_the_log(script):
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "model.log")
        log.touch()
        reader = LogReader(log, MARKERS, Cursor(), SMALL_PIECE)
        found, expected = drain(reader), []
        for number, (junk, marker, end, cut, then) in enumerate(script):
            line = b"%d: %s %s" % (number, junk, marker or b"")
            expected += [number] if marker else []
            append(log, line[:cut])
            if then != "nothing":
                found += drain(reader)
            append(log, line[cut:] + end)
            if then == "restart":
                reader.close()
                reader = LogReader(log, MARKERS, reader.cursor, SMALL_PIECE)
            elif then == "truncate":
                found += drain(reader)
                log.write_bytes(b"")
            elif then == "rotate":
                log.rename(log.with_suffix(f".{number}"))
                log.touch()
        found += drain(reader)
        reader.close()

    assert [int(line.text.partition(":")[0]) for line in found] == expected
