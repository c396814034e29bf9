"""The size of a prompt, and the number of answers."""

import base64
import json
import math
import random

import pytest

from tests.support.profiles import prepare, routes_of
from workergate.payloads.request_size import Size

ROUTES = routes_of(
    BACKEND="vllm", OPENAI_ROUTES="/v1/completions,/v1/chat/completions,/v1/embeddings"
)
COMPLETIONS, CHAT, EMBEDDINGS = ROUTES.values()
PROMPT = "abc " * 999 + "ab"  # 4,000 bytes with its quotes
FILE = random.Random(1).randbytes(300_000)
BASE64 = base64.b64encode(FILE).decode()
PICTURE = f"data:image/png;base64,{BASE64}"
LINES = base64.encodebytes(FILE).decode()


@pytest.mark.parametrize(
    ("route", "payload", "size"),
    [
        (COMPLETIONS, {"prompt": PROMPT, "max_tokens": 9}, Size(4000, 0, 1, 9)),
        (COMPLETIONS, {"prompt": ["a", "b", "c"], "n": 2}, Size(13, 0, 6, math.inf, 3)),
        (COMPLETIONS, {"prompt": [1, 2, 3], "n": -1, "max_tokens": -1}, Size(7, 0, 1, math.inf)),
        (COMPLETIONS, {"prompt": [[1], [2]], "n": 1e99}, Size(9, 0, 4096, math.inf, 2)),
        (CHAT, {"messages": [{"url": PICTURE}, {"url": PICTURE}]}, Size(21, 2, 1, math.inf)),
        (CHAT, {"messages": [{}], "tools": PROMPT}, Size(4004, 0, 1, math.inf)),
        (EMBEDDINGS, {"input": PROMPT}, Size(4000, 0, 0, 0)),
        (COMPLETIONS, json.dumps({"prompt": "中" * 1000}).encode(), Size(6002, 0, 1, math.inf)),
        (COMPLETIONS, {"prompt": "", "best_of": 1, "n": 8}, Size(2, 0, 8, math.inf)),
        (COMPLETIONS, {"prompt": "", "max_tokens": 0}, Size(2, 0, 1, math.inf)),
        (CHAT, {"messages": [{"images": [BASE64]}]}, Size(16, 1, 1, math.inf)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_payloads_size(route, payload, size):
    assert prepare(route, payload).size == size


def size_with(field, as_json):
    return prepare(CHAT, f'{{"messages": [{{"{field}": {as_json}}}]}}'.encode()).size


@pytest.mark.parametrize(
    "as_json",
    [
        json.dumps(LINES),
        json.dumps(LINES.replace("\n", "\r\n")),
        json.dumps("\n" + LINES.replace("\n", " \n  ")),
        json.dumps(f"DATA:audio/wav; codecs=1;BASE64,{LINES}"),
        json.dumps(base64.urlsafe_b64encode(FILE).decode()),
        json.dumps(LINES).replace("/", "\\/").replace("+", "\\u002B"),
    ],
    ids=["lines", "Windows", "indented", "data URL", "URL-safe", "escaped"],
)
def test_a_recording_is_one_file_however_its_base64_is_written(as_json):
    size = size_with("data", as_json)

    assert (size.files, size.text_bytes < 20) == (1, True)


@pytest.mark.parametrize(
    ("field", "value", "is_file"),
    [
        ("image_url", "https://example.com/a", True),
        ("video_url", {"detail": "low", "url": "https://example.com/a"}, True),
        ("source", {"type": "url", "url": "https://example.com/a"}, True),
        ("input", {"url": "https://example.com/a"}, False),
    ],
)
def test_an_address_is_a_file_to_download_only_in_a_media_part(field, value, is_file):
    size = size_with(field, json.dumps(value))

    assert (size.files, size.has_links) == (is_file, is_file)


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("content", BASE64),
        ("text", PICTURE),
        ("output", "中" * 2000),
        ("output", "word\n" * 2000),
        ("output", PROMPT),
    ],
    ids=lambda value: value[:10],
)
def test_text_that_resembles_a_file_is_text(field, text):
    size = size_with(field, json.dumps(text))

    assert (size.files, size.text_bytes > len(text)) == (0, True)
