import base64
import json
import random

import pytest
from urllib3 import encode_multipart_formdata

from workergate.http.errors import HttpError
from workergate_router.gateway.forms import form_as_json

FIELD = b'Content-Disposition: form-data; name="a"'


async def payload_of(*fields):
    body, content_type = encode_multipart_formdata(fields)
    return json.loads(await form_as_json(content_type, body))


async def test_long_texts_and_files_arrive_whole():
    text = 'é "a"\r\n--\N{GRINNING FACE}' * 100_000
    content = random.Random(0).randbytes(1_000_001)

    payload = await payload_of(("text", text), ("file", ("a", content, "a/b")), ("text", ""))

    url = f"data:a/b;name=a;base64,{base64.b64encode(content).decode()}"
    assert payload == {"text": [text, ""], "file": url}


@pytest.mark.parametrize(
    ("name", "declared", "head"),
    [
        ("blob", "audio/webm", "audio/webm;name=blob"),
        (
            "é, b.webm",
            'Audio/WebM; codecs="opus"',
            "audio/webm;codecs=opus;name=%C3%A9%2C%20b.webm",
        ),
        ("a.wav", 'audio/wav; name=b; x="\\",', "audio/wav;name=a.wav"),
        ("a.wav", "no type", "application/octet-stream;name=a.wav"),
    ],
)
async def test_a_file_keeps_its_name_and_its_type(name, declared, head):
    assert await payload_of(("f", (name, b"\xff", declared))) == {"f": f"data:{head};base64,/w=="}


@pytest.mark.parametrize(
    "body",
    [
        b"--b\r\n%b\r\n\r\n1\r\n--b--",
        b"a preamble\r\n--b \r\n%b\r\n\r\n1\r\n--b--\r\nan epilogue",
        b"\r\n--b\r\nContent-Length: 1\r\n%b\r\n\r\n1\r\n--b--\r\n",
    ],
)
async def test_what_the_standard_allows_around_a_part_is_skipped(body):
    assert await form_as_json('multipart/form-data; Boundary="b"', body % FIELD) == b'{"a":"1"}'


async def test_a_form_with_too_many_parts_says_so():
    with pytest.raises(HttpError, match="over 1000 parts"):
        await payload_of(*[("a", "1")] * 1001)
