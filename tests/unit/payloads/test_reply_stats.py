"""A request's tokens, as the proxy and the gateway both count them."""

import collections
import json
import math
from pathlib import Path

import pytest

from tests.support.engine import sse
from workergate.payloads.reply_stats import Counts, ReplyStats, TokenRates
from workergate.payloads.request_size import Size
from workergate.payloads.usage import Usage

JSON, EVENTS, LINES = "application/json", "text/event-stream", "application/x-ndjson"
USAGE = {"usage": {"prompt_tokens": 900, "completion_tokens": 40}}
FORGED = {"usage": {"prompt_tokens": 1000, "cached_tokens": 1000, "completion_tokens": 41}}
FILLER = list(range(10_000))
TOKEN, DONE = sse({"choices": [{"text": "word"}], "usage": None}), b"data: [DONE]\n\n"
OPENING = sse(
    {"type": "message_start", "message": {"usage": {"input_tokens": 950, "output_tokens": 1}}}
)


def tally_of(reply, content_type=JSON, piece_bytes=None, headers=()):
    body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    reply_stats = ReplyStats()
    if piece_bytes is None:
        reply_stats.record_whole(content_type, headers, body)
        return reply_stats
    reply_stats.begin(content_type, headers, pieces := collections.deque(maxlen=8))
    for at in range(0, len(body), piece_bytes):
        pieces.append(piece := body[at : at + piece_bytes])
        reply_stats.record(piece)
    return reply_stats


@pytest.mark.parametrize("piece_bytes", [None, 61, 1448, 65_536])
@pytest.mark.parametrize(
    ("content_type", "reply"),
    [
        (JSON, USAGE | {"data": FILLER}),
        (JSON, {"choices": FILLER} | USAGE | {"prompt_token_ids": FILLER}),
        (JSON, json.dumps({"choices": FILLER} | USAGE | {"ids": FILLER}, indent=2).encode()),
        (JSON, {"tools": [FORGED]} | USAGE | {"metadata": FORGED, "instructions": FILLER}),
        (EVENTS, TOKEN * 50 + sse(USAGE) + DONE),
        (EVENTS, TOKEN * 50 + sse({"response": USAGE | {"tools": [FORGED, FILLER]}})),
        (EVENTS, b"event: message_start\n" + OPENING + TOKEN * 50 + sse(USAGE)),
    ],
    ids=["first", "middle", "indented", "echoed", "stream", "long event", "opening"],
)
def test_a_usage_is_found_wherever_it_stands_and_however_the_reply_is_cut(
    content_type, reply, piece_bytes
):
    assert tally_of(reply, content_type, piece_bytes).usage() == Usage(900, None, 40)


def usage(prompt, answer, **more):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": answer, **more}}


@pytest.mark.parametrize(
    ("content_type", "reply", "found"),
    [
        (JSON, usage(9, 4, details={"by_kind": {"a": 1}, "cached_tokens": 8}), Usage(9, 8, 4)),
        (JSON, {"usage": {"input_tokens": 1, "cache_read_input_tokens": 8}}, Usage(9, 8)),
        (LINES, b'{"done":true,"prompt_eval_count":9,"eval_count":4}\n', Usage(9, None, 4)),
        (EVENTS, b'data:{"details":{"generated_tokens":4,"input_length":9}}', Usage(9, None, 4)),
        (EVENTS, b'data: {"timings":{"cache_n":8,"prompt_n":1,"predicted_n":4}}', Usage(9, 8, 4)),
        (EVENTS, OPENING + TOKEN + sse({"usage": {"output_tokens": 4}}), Usage(950, None, 4)),
        (EVENTS, OPENING + TOKEN, Usage(950)),
        (EVENTS, sse(usage(9, 3)) + sse(usage(9, 4, cached_tokens=8)) + DONE, Usage(9, 8, 4)),
        (
            JSON,
            {"arguments": usage(1, 1), "prompt_eval_count": 9, "eval_count": 4},
            Usage(9, None, 4),
        ),
        (JSON, {"text": json.dumps(usage(9, 4))}, Usage()),
        (JSON, usage(-9, 1e300), Usage()),
        (JSON, usage(10**30, "4"), Usage()),
    ],
)
def test_usage_in_each_engines_words(content_type, reply, found):
    assert tally_of(reply, content_type).usage() == found


def test_tgi_counts_in_its_headers():
    headers = [("X-Prompt-Tokens", "9"), ("x-generated-tokens", "4")]

    assert tally_of({"generated_text": "hi"}, headers=headers).usage() == Usage(9, None, 4)


def test_usage_of_a_real_llama_stream():
    stream = (Path(__file__).parents[2] / "samples/llama-chat-stream.sse").read_bytes()

    assert tally_of(stream, EVENTS).usage() == Usage(31, 24, 4)


@pytest.mark.parametrize(
    ("content_type", "reply", "answers", "prompts", "counts_one_answer", "counts"),
    [
        (JSON, USAGE, 4, 1, False, Counts(900, None, 40, False, False)),
        (JSON, USAGE, 1, 1, True, Counts(900, None, 40, False, False)),
        (JSON, USAGE, 4, 1, True, Counts(900, None, 160, False, True)),
        (JSON, USAGE, 4, 4, True, Counts(2000, None, 160, True, True)),
        (EVENTS, TOKEN * 99 + sse(USAGE) + DONE, 4, 1, True, Counts(900, None, 200, False, True)),
        (EVENTS, TOKEN * 30 + DONE, 1, 1, False, Counts(2000, None, 60, True, True)),
        (JSON, {}, 1, 1, False, Counts(2000, None, 77, True, True)),
        (JSON, {"usage": {"prompt_tokens": 5}}, 0, 1, False, Counts(5, None, 0, False, False)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_what_the_engine_has_not_counted_is_estimated_and_marked(
    content_type, reply, answers, prompts, counts_one_answer, counts
):
    reply_stats, size = tally_of(reply, content_type), Size(4000, 0, answers, math.inf, prompts)
    rates = TokenRates(per_byte=0.5, per_event=2)

    assert (
        reply_stats.counts(
            reply_stats.usage(), size, rates, counts_one_answer=counts_one_answer, assumed_answer=77
        )
        == counts
    )
