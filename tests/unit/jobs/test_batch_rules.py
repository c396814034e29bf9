import codecs
import json

import pytest

from tests.support.batches import jsonl, line
from workergate_jobs.batches.input import BadLineError, LineReader, split_lines
from workergate_jobs.batches.output import reply_line
from workergate_jobs.batches.schedule import Pace, statuses_of
from workergate_jobs.records import Batch, Job, StoredReply, Target, Tokens

CLEAN = jsonl([line("a"), line("é")])


async def read(content, piece_bytes):
    async def pieces():
        for start in range(0, len(content), piece_bytes):
            yield content[start : start + piece_bytes]

    reader, found, number = LineReader(), {}, 0
    async for text in split_lines(pieces()):
        if request := reader.read(text, number := number + 1):
            found[number] = request.custom_id, request.route, json.loads(bytes(request.body))
    return found


@pytest.mark.parametrize("piece_bytes", [1, 2, 1000])
@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN.rstrip(), [1, 2]),
        (codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"), [1, 2]),
        (CLEAN.replace(b"\n", b"\r"), [1, 2]),
        (CLEAN.replace(b"\n", b"\n" + codecs.BOM_UTF8), [1, 2]),
        (b"\r\n" + CLEAN.replace(b"\n", b" \r\n\t\r\n\n"), [2, 5]),
        (CLEAN.replace(b'"POST"', b'" post"').replace(b'"/v1', b'" v1'), [1, 2]),
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(content, numbers, piece_bytes):
    wanted = [(name, "/v1/completions", {"prompt": name, "max_tokens": 1}) for name in "aé"]

    assert await read(content, piece_bytes) == dict(zip(numbers, wanted, strict=True))


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (CLEAN.decode().encode("utf-16"), "invalid_encoding"),
        (CLEAN.replace(b"\\u00e9", "é".encode("cp1252")), "invalid_encoding"),
        (json.dumps(line("a"), indent=2).encode(), "invalid_json_line"),
        (json.dumps([line("a")]).encode(), "invalid_json_line"),
        (b"[" * 100_000, "invalid_json_line"),
        (CLEAN * 2, "duplicate_custom_id"),
        (jsonl([line("a") | {"custom_id": 1}]), "invalid_type"),
        (jsonl([line("\ud83d")]), "invalid_type"),
        (jsonl([line("a") | {"body": "text"}]), "invalid_type"),
        (jsonl([line("a") | {"method": "GET"}]), "invalid_method"),
        (jsonl([{"custom_id": "a"}]), "missing_required_parameter"),
        (jsonl([line("a", stream=True)]), "streaming_unsupported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_line_is_refused_with_its_cause(content, code):
    with pytest.raises(BadLineError) as refusal:
        await read(content, 1000)

    assert refusal.value.problem.code == code


@pytest.mark.parametrize(
    ("media_type", "body", "shown"),
    [
        ("application/json", '{\r\n "a": "\u2028\x85"\n}\n'.encode(), {"a": "\u2028\x85"}),
        ("application/json", b"[1,\n2]", [1, 2]),
        ("application/json", b'{"a": "\xff"}', {"a": "\ufffd"}),
        ("application/json", b'{"a":1}}\n{"custom_id":"x"', '{"a":1}}\n{"custom_id":"x"'),
        ("text/plain; charset=utf-8", b"two\nlines", "two\nlines"),
        ("audio/wav", b"\x00\x01", "data:audio/wav;base64,AAE="),
        ("", b"", ""),
    ],
)
def test_any_reply_becomes_one_line_of_json(media_type, body, shown):
    reply = StoredReply(200, [("Content-Type", media_type)], len(body))

    text = b"".join(reply_line("id", 'a"\u2028', reply, bytearray(body), Tokens())).decode()

    (only,) = map(json.loads, text.splitlines())
    assert (only["custom_id"], only["response"]["body"]) == ('a"\u2028', shown)


def test_usage_is_added_up_from_each_api():
    tokens, details = Tokens(), {"output_tokens_details": {"reasoning_tokens": 2}}
    for usage in (
        {
            "prompt_tokens": 10,
            "completion_tokens": 1,
            "prompt_tokens_details": {"cached_tokens": 4},
        },
        {"input_tokens": 20, "output_tokens": 5} | details,
        None,
    ):
        reply = StoredReply(200, [("Content-Type", "application/json")], 0)
        list(reply_line("id", "a", reply, bytearray(json.dumps({"usage": usage}).encode()), tokens))

    assert tokens == Tokens(input=30, cached=4, output=6, reasoning=2)


@pytest.mark.parametrize(
    ("now", "done", "behind", "seconds_left"),
    [(0, 0, 0, 800), (50, 0, 0, 750), (425, 100, 398, 375), (425, 600, 0, 375), (900, 990, 8, 50)],
)
def test_a_batch_is_planned_to_end_a_fifth_of_its_window_early(now, done, behind, seconds_left):
    terms = {"endpoint": "", "input_file_id": "", "completion_window": "", "output_lasts_s": 0}
    targets = [Target("/a", "a", "", 1000), Target("/b", "finished", "", 0)]
    batch = Batch(
        **terms, status="in_progress", total=1000, completed=done, running=2, targets=targets
    )
    job = Job(id="", token="", route="", created_at=0, deadline_at=1000, batch=batch)

    (status,) = statuses_of(job, now)

    assert (status.model, status.left, status.seconds_left) == ("a", 1000 - done, seconds_left)
    assert status.behind == pytest.approx(behind, abs=bool(behind))


def test_a_batchs_models_share_its_delay_by_the_lines_that_they_have_left():
    terms = {"endpoint": "", "input_file_id": "", "completion_window": "", "output_lasts_s": 0}
    targets = [Target("/a", "a", "", 50), Target("/b", "a", "", 25), Target("/a", "b", "", 25)]
    batch = Batch(**terms, status="in_progress", total=100, running=20, targets=targets)
    job = Job(id="", token="", route="", created_at=0, deadline_at=1000, batch=batch)

    assert {each.model: each.behind for each in statuses_of(job, 900)} == {"a": 60, "b": 20}


def test_the_expected_end_leaves_out_the_wait_for_a_worker():
    pace = Pace()

    assert pace.expected_end_at(0, 0, 100, now=0) is None
    assert pace.expected_end_at(0, 4, 100, now=500) is None
    assert pace.expected_end_at(10, 4, 100, now=510) == 600
