import base64
import json
import random

import pytest
from urllib3 import encode_multipart_formdata

from workergate.http.errors import HttpError
from workergate.payloads.data_urls import read_head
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
        ("é, b;;.webm", "a/b;codecs=opus", "a/b;codecs=opus;name=%C3%A9%2C%20b%3B%3B.webm"),
        ("a", 'A/b; name=b; x=",', "a/b;name=a;declared=A%2Fb%3B%20name%3Db%3B%20x%3D%22%2C"),
        ("a.wav", "no type", "application/octet-stream;name=a.wav;declared=no%20type"),
    ],
)
async def test_a_file_keeps_its_name_and_its_type(name, declared, head):
    assert await payload_of(("f", (name, b"\xff", declared))) == {"f": f"data:{head};base64,/w=="}


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        (rb'filename="a\"; b\\"', 'a"; b\\'),
        (rb'filename="C:\a.txt"', "C:\\a.txt"),
        (b'filename=""', ""),
        (b"FILENAME = a.txt ;", "a.txt"),
        (b"filename*=utf-8''%C3%A9; filename=e", "é"),
    ],
)
async def test_a_name_is_read_in_each_clients_spelling(parameters, name):
    body = b"--b\r\n%b; %b\r\n\r\n\r\n--b--" % (FIELD, parameters)
    payload = json.loads(await form_as_json("multipart/form-data; boundary=b", body))

    assert read_head(payload["a"])[0].name == name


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
