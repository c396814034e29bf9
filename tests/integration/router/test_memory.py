"""The real router's and proxy's peak memory stays near a body's size, whatever is large in it."""

import re
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.engine import StandInEngine
from tests.support.profiles import OPENAI_ROUTES
from tests.support.router import AUTHORIZED

MB = 1_000_000
SIZE = 12 * MB
# malloc would otherwise keep the blocks of one request, and hide what the next one takes.
FRESH_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": 2**17}
pytestmark = pytest.mark.timeout(300)

EMOJI = "\N{GRINNING FACE}".encode()
# What stands in for each mark in a body. One emoji makes Python keep four bytes for each character.
TEXTS = {
    "words": lambda: b"ab " * (SIZE // 3),
    "base64": lambda: b"QUJD" * (SIZE // 4),
    "an emoji": lambda: b"a" * SIZE + EMOJI,
    "escapes": lambda: rb"abcdefg\n\"\u00e9\/" * (SIZE // 19) + rb"\ud83d\ude00",
    "half an emoji": lambda: b"a" * SIZE + rb"\ud83d\ude00\ud83d",
}
MARKS = {b"TEXT": TEXTS, b"VALUES": {"tiny values": lambda: b"[]," * (SIZE // 3) + b"[]"}}
ANSWERED, REFUSED, EITHER = {200}, {400, 404, 422}, {200, 400, 404, 422}

# The route, the payload, the statuses, and the copies of the body that the proxy needs.
PAYLOADS = [
    ("completions", '{"prompt":"TEXT"}', ANSWERED, 0),
    ("completions", '{"prompt":[VALUES]}', ANSWERED, 0),
    ("completions", '{"max_tokens":"TEXT"}', ANSWERED, 0),
    ("completions", '{"model":"TEXT"}', EITHER, 0),
    ("completions", '{"TEXT":1}', REFUSED, 0),
    ("chat/completions", '{"messages":[{"content":"TEXT"}]}', ANSWERED, 0),
    ("chat/completions/batch", '{"messages":[[{"content":"TEXT"}]]}', ANSWERED, 0),
    ("chat/completions/batch", '{"messages":[VALUES]}', ANSWERED, 0),
    ("responses", '{"previous_response_id":"TEXT"}', EITHER, 0),
    ("embeddings", '{"input":["TEXT"]}', ANSWERED, 0),
    ("rerank", '{"query":"a","documents":["TEXT"]}', ANSWERED, 0),
    ("audio/speech", '{"input":"TEXT"}', ANSWERED, 0),
    ("audio/speech", '{"ref_audio":"data:,TEXT"}', ANSWERED, 0),
    ("audio/speech", '{"references":[VALUES]}', REFUSED, 0),
    ("audio/speech/batch", '{"items":[{"input":"TEXT"}]}', ANSWERED, 0),
    ("audio/speech/batch", '{"items":[{"input":"TEXT","ref_audio":""}]}', ANSWERED, 2),
    ("audio/transcriptions", '{"file":"TEXT"}', EITHER, 1),
    ("audio/transcriptions", '{"file":"data:audio/wav;name=TEXT.wav;base64,UklGRg=="}', REFUSED, 0),
    ("audio/transcriptions", '{"file":"UklGRg==","filename":"TEXT"}', REFUSED, 0),
    ("audio/transcriptions", '{"file":"UklGRg==","prompt":"TEXT"}', ANSWERED, 1),
    ("audio/transcriptions", '{"file":"UklGRg==","extra":{"a":[VALUES]}}', ANSWERED, 1),
    ("images/generations", '{"size":"TEXT"}', REFUSED, 0),
    ("images/edits", '{"url":"data:,TEXT"}', ANSWERED, 1),
    ("videos/sync", '{"image_reference":[{"image_url":"data:,TEXT"}]}', ANSWERED, 1),
]
ENVELOPES = [
    ("/v1/completions", '{"payload":{},"session_id":"TEXT"}'),
    ("/v1/completions", '{"payload":{},"auth_data":{"url":"TEXT"}}'),
    ("/v1/completions", '{"payload":{},"TEXT":1}'),
    ("/v1/completions", '{"payload":"TEXT"}'),
    ("/session/get", '{"session_id":"TEXT"}'),
    ("/jobs/get", '{"id":"TEXT","token":"a"}'),
]


class DiscardingEngine(StandInEngine):
    """A stand-in that takes any body."""

    async def _post(self, request):
        await request.release()
        return web.json_response({})


@pytest.fixture
async def engine():
    async with DiscardingEngine() as stand_in:
        yield stand_in


@pytest.fixture
async def bundle(start_bundle):
    return await start_bundle(OPENAI_ROUTES=",".join(OPENAI_ROUTES), **FRESH_BLOCKS)


def bodies(template):
    for mark, fillings in MARKS.items():
        for kind, make in fillings.items() if mark in template else ():
            yield kind, template.replace(mark, make())


def peak_bytes(process):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


async def measure(bundle, url, body, content_type="application/json"):
    """Return the reply's status, and how far each process grew, in sizes of the body."""

    async def pieces():
        for start in range(0, len(body), MB):
            yield body[start : start + MB]

    processes = [bundle.service(name) for name in ("router", "proxy")]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the peak
    before = list(map(peak_bytes, processes))
    headers = AUTHORIZED | {"Content-Type": content_type}
    async with bundle.http.post(url, data=pieces(), headers=headers) as reply:
        assert len(await reply.read()) < 20_000, "the reply quotes the whole field"
    grown = [
        (peak_bytes(p) - start) / len(body) for p, start in zip(processes, before, strict=True)
    ]
    return reply.status, *grown


def is_within(grown, copies, kind):
    """Half an emoji is JSON only to Python, and reading it takes a copy for a moment."""
    return grown < 1.5 + copies + (kind == "half an emoji")


async def test_no_field_of_a_payload_swells(bundle):
    wrong = []
    for route, template, statuses, copies in PAYLOADS:
        for kind, body in bodies(template.encode()):
            status, router, proxy = await measure(bundle, f"{bundle.router_url}/v1/{route}", body)
            print(figures := f"{route} {template} {kind}: {status} {router:.1f} {proxy:.1f}")
            fits = is_within(router, 0, kind) and is_within(proxy, copies, kind)
            if status not in statuses or not fits:
                wrong.append(figures)

    assert not wrong


async def test_a_body_is_not_copied_to_encrypt_it(start_bundle):
    bundle = await start_bundle(USE_SSL="true", **FRESH_BLOCKS)
    body = b'{"prompt":"%b"}' % TEXTS["words"]()

    for _ in range(2):  # the second one takes the kept connection
        status, router, proxy = await measure(bundle, f"{bundle.router_url}/v1/completions", body)
        assert (status, router < 1.5, proxy < 1.5) == (200, True, True), (router, proxy)


async def test_no_field_around_a_payload_swells(bundle):
    wrong = []
    for path, template in ENVELOPES:
        for kind, body in bodies(template.encode()):
            status, _, proxy = await measure(bundle, bundle.url + path, body)
            print(figures := f"{path} {template} {kind}: {status} {proxy:.1f}")
            if status != 422 or not is_within(proxy, 0, kind):
                wrong.append(figures)

    assert not wrong


async def test_no_part_of_a_form_swells(bundle):
    def part(disposition, content):
        return b"--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (disposition, content)

    file = b'name="file"; filename="a.wav"'
    url, wrong = f"{bundle.router_url}/v1/audio/transcriptions", []
    for kind, disposition, content, expected in (
        ("a file", file, bytes(SIZE), 200),
        ("words", b'name="prompt"', TEXTS["words"](), 200),
        ("an emoji", b'name="prompt"', TEXTS["an emoji"](), 200),
        ("line ends", b'name="prompt"', b"abcde\n" * (SIZE // 6) + EMOJI, 200),
        ("control characters", b'name="prompt"', bytes(SIZE), 400),
        ("a name", b'name="%b"' % TEXTS["an emoji"](), b"", 400),
    ):
        body = part(disposition, content) + part(file, b"RIFF") * (kind != "a file") + b"--b--\r\n"
        status, router, proxy = await measure(bundle, url, body, "multipart/form-data; boundary=b")
        print(figures := f"{kind}: {status} {router:.1f} {proxy:.1f}")
        if status != expected or router > (2.7 if status == 200 else 3.6) or proxy > 2.7:
            wrong.append(figures)

    assert not wrong
