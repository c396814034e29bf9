import base64
import io
import json
import random
import wave

import pytest

from tests.support.profiles import (
    OPENAI_ROUTES,
    body_of,
    form_of,
    prepare,
    routes_of,
    sample_of,
    sent,
    settings_of,
)
from workergate.engines import ollama, prompts
from workergate.errors import PayloadError
from workergate.hooks import File

ROUTES = routes_of(BACKEND="vllm", OPENAI_ROUTES=",".join(OPENAI_ROUTES))
COMPLETIONS = ROUTES["/v1/completions"]
URL = "https://example.com/a.wav"


def encoded(content=b"data"):
    return base64.b64encode(content).decode()


def recording(seconds):
    with wave.open(buffer := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 1, 100, 0, "NONE", ""))
        audio.writeframes(bytes(100 * seconds))
    return encoded(buffer.getvalue())


def events(*items):
    return b"".join(b"data: %b\r\n\r\n" % json.dumps(item).encode() for item in items)


@pytest.mark.parametrize("path", [path for path in OPENAI_ROUTES if ROUTES[path].spec.benchmark])
def test_every_routes_sample_is_one_reference_request(path):
    assert prepare(ROUTES[path], sample_of(ROUTES[path])).workload == 500


@pytest.mark.parametrize(
    ("route", "payload", "workload"),
    [
        ("chat/completions/batch", {"messages": [[]] * 3, "max_tokens": 100}, 300),
        ("chat/completions/batch", {"messages": [[]] * 2}, 1000),
        ("embeddings", {"input": "é" * 1200}, 1000),
        ("embeddings", {"input": ["a" * 200, [1] * 100]}, 500),
        ("embeddings", {"input": [1] * 300}, 1000),
        ("embeddings", {"input": ""}, 50),
        ("embeddings", {"input": "a" * 2_399_998}, 2_000_000),
        ("rerank", {"query": "q" * 60, "documents": ["d" * 250, {}] * 16}, 1000),
        ("score", {"queries": ["q" * 480] * 2, "items": ["d" * 2000] * 2}, 500),
        ("audio/speech", {"input": "a" * 500, "references": [{"audio_path": URL}]}, 1000),
        ("audio/speech/batch", {"items": [{"input": "a" * 100}] * 2, "ref_audio": URL}, 1200),
        ("audio/transcriptions", {"file": recording(60)}, 1000),
        ("audio/translations", {"file": encoded(bytes(96_000)), "filename": "a.MP3"}, 100),
        ("images/generations", {"n": 2, "size": "512X1024"}, 500),
        ("images/generations", {"size": "auto"}, 500),
        ("images/edits", {"url": URL, "n": 3}, 1500),
        ("videos/sync", {"size": "832x960", "width": 1, "seconds": 3, "fps": 11}, 1000),
        ("videos/sync", {"num_frames": 66, "num_outputs_per_prompt": 2}, 2000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_workloads_are_in_reference_units(route, payload, workload):
    assert prepare(ROUTES[f"/v1/{route}"], payload).workload == pytest.approx(workload)


def test_uploads_become_files_with_safe_names_and_the_rest_becomes_text():
    payload = {
        "image": [f"data:image/png;base64,{encoded()}", "ZGF0\r\nYQ==\n"],
        "filename": ["..\\my cat.JPG"],
        "flags": [True, {"a": 1}],
        "user": None,
        "url": "",
    }

    assert form_of(prepare(ROUTES["/v1/images/edits"], payload)).fields == [
        ("image", File("my_cat.JPG", b"data", "image/png")),
        ("image", File("image.png", b"data", "image/png")),
        ("flags", "true"),
        ("flags", '{"a":1}'),
        ("model", "tiny"),
    ]


@pytest.mark.parametrize(
    ("head", "filename", "name", "content_type"),
    [
        ("", None, "file.wav", "audio/wav"),
        ("", "voice.oga", "voice.oga", "audio/ogg"),
        ("data:application/octet-stream;name=a.MP3;base64,", None, "a.MP3", "audio/mpeg"),
        ("data:application/octet-stream;name=blob;base64,", None, "file.wav", "audio/wav"),
        ("data:audio/webm;name=blob;base64,", None, "blob.webm", "audio/webm"),
        ("data:audio/webm; codecs=opus;base64,", None, "file.webm", "audio/webm;codecs=opus"),
        ("data:video/webm;base64,", "a.webm", "a.webm", "video/webm"),
        ("DATA:Audio/MPEG;base64,", None, "file.mp3", "audio/mpeg"),
        ("data:audio/x-m4a;base64,", "call 10.30", "call_10.30.m4a", "audio/x-m4a"),
        ("data:audio/amr;base64,", "a.amr", "a.amr", "audio/amr"),
        ("data:audio/m3u8;base64,", "a.m3u8", "a.m3u8.wav", "audio/m3u8"),
        ("data:audio/ogg\r\nX-Mine: 1;base64,", "a.ogg", "a.ogg", "audio/ogg"),
    ],
)
def test_an_upload_keeps_its_declared_type(head, filename, name, content_type):
    payload = {"file": head + encoded(), "filename": filename}
    request = prepare(ROUTES["/v1/audio/transcriptions"], payload)

    assert form_of(request).get("file").name == name
    assert f"Content-Type: {content_type}\r\n\r\ndata\r\n".encode() in body_of(request)


@pytest.mark.parametrize("size", [49_149, 49_150, 49_151, 49_152, 49_153, 300_001])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_a_file_that_is_decoded_in_pieces_arrives_whole(encode, size):
    content = random.Random(size).randbytes(size)
    raw = json.dumps({"file": encode(content).decode()}).encode()

    for spelling in (raw, raw.replace(b"/", rb"\/")):
        form = form_of(prepare(ROUTES["/v1/audio/transcriptions"], spelling))
        assert form.get("file").content == content


def test_a_long_text_of_a_form_arrives_whole():
    text = 'é "a"\n\N{GRINNING FACE}' * 200_000
    raw = json.dumps({"file": encoded(), "prompt": text}).encode()

    assert form_of(prepare(ROUTES["/v1/audio/transcriptions"], raw)).get("prompt") == text


def test_a_list_of_video_references_goes_as_one_json_field():
    references = [{"image_url": URL}] * 2
    form = form_of(prepare(ROUTES["/v1/videos/sync"], {"image_reference": references}))

    assert json.loads(form.get("image_reference")) == references


def test_an_empty_voice_is_sent_as_none():
    batch = sent(ROUTES["/v1/audio/speech/batch"], {"ref_audio": "", "items": [{"ref_audio": ""}]})

    assert batch == {"ref_audio": None, "items": [{"ref_audio": None}]}


@pytest.mark.parametrize(
    ("route", "payload", "message"),
    [
        ("audio/transcriptions", {}, "file is missing"),
        ("audio/transcriptions", {"file": "not base64!"}, "file must be a file's content"),
        ("audio/transcriptions", {"file": "A" * 65_531 + "=AAAAAAAA"}, "must be a file's content"),
        ("audio/transcriptions", {"file": ""}, "file must be a file's content"),
        ("audio/transcriptions", {"file": encoded(), "filename": "a.exe"}, "one of .wav, .flac"),
        ("audio/transcriptions", {"file": encoded(), "filename": "wav"}, "one of .wav, .flac"),
        ("audio/speech", {"ref_audio": "/srv/voice.wav"}, "ref_audio must be an http"),
        ("audio/speech", {"references": [{"audio_path": "file:///a"}]}, "must be an http"),
        ("audio/speech/batch", {"items": [{"ref_audio": "a.wav"}]}, "must be an http"),
        ("audio/speech/batch", {"items": ["hi"]}, "items must be a list of objects"),
        ("images/edits", {"prompt": "hi"}, "image is missing"),
        ("images/edits", {"image": [encoded()] * 17}, "17 files; send at most 16"),
        ("images/edits", {"url[]": [URL, "a.png"]}, r"url\[\] must be an http"),
        ("videos/sync", {"source_video": [encoded()] * 2}, "send at most 1"),
        ("videos/sync", {"video_reference": {"video_url": "a.mp4"}}, "must be an http"),
        ("videos/sync", {"extra": [0] * 1001}, "more than 1000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_upload_is_refused_with_its_field(route, payload, message):
    with pytest.raises(PayloadError, match=message):
        prepare(ROUTES[f"/v1/{route}"], payload)


def test_uploads_are_limited_by_file_and_by_request():
    route, largest = ROUTES["/v1/images/edits"], bytes(25 * 1024 * 1024)

    assert form_of(prepare(route, {"image": encoded(largest)})).get("image").content == largest
    with pytest.raises(PayloadError, match="image is larger than 25 MiB"):
        prepare(route, {"image": encoded(largest + b"!")})
    with pytest.raises(PayloadError, match="exceed 64 MiB"):
        prepare(route, {"image": [encoded(largest)] * 3})


def test_samples_share_the_system_prompt_and_then_differ():
    first, second = (sample_of(ROUTES["/v1/chat/completions"], seed) for seed in (1, 2))

    assert first["messages"][0] == second["messages"][0]
    assert first["messages"][1]["content"][:20] != second["messages"][1]["content"][:20]
    assert len(first["messages"][1]["content"]) > 10 * len(prompts.SYSTEM_PROMPT)
    assert (first["ignore_eos"], first["stream_options"]) == (True, {"include_usage": True})


def test_a_sample_can_be_short_and_unstreamed():
    sample = sample_of(COMPLETIONS, scale=0.02, stream=False)

    assert sample["max_tokens"] == 10
    assert len(sample["prompt"].split()) < 40
    assert not {"stream", "stream_options"} & sample.keys()


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        (b'{\n"usage": {"completion_tokens": 7}\n}', 7),
        (b'{"usage": {"completion_tokens": 900}}', 500),
        (b'{"choices": [{"text": "uncounted"}]}', 500),
        (
            events(
                {"choices": [{"text": "a"}], "usage": None}, {"usage": {"completion_tokens": 9}}
            ),
            9,
        ),
        (events(*({"choices": [{"delta": {"content": text}}]} for text in (None, "a", "b"))), 2),
        (b"data: [DONE]\n\n", 0),
    ],
)
def test_only_tokens_that_came_are_delivered(body, tokens):
    request = prepare(COMPLETIONS, sample_of(COMPLETIONS))

    assert COMPLETIONS.benchmark_workload(request, body) == tokens


def test_an_error_inside_a_stream_is_a_failure():
    with pytest.raises(PayloadError, match="out of memory"):
        COMPLETIONS.benchmark_workload(prepare(COMPLETIONS, {}), events({"error": "out of memory"}))


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        (b'{"generated_text": "a", "details": {"generated_tokens": 5}}', 5),
        (b'data:{"token": {}}\n\ndata:{"token": {}, "details": null}\n\n', 2),
        (b'{"generated_text": "a"}', 128),
    ],
)
def test_tgi_delivers_the_tokens_that_it_counted(body, tokens):
    route = routes_of(BACKEND="tgi")["/generate"]

    assert route.benchmark_workload(prepare(route, sample_of(route)), body) == tokens


@pytest.mark.parametrize(
    ("model", "listed", "found"),
    [
        ("qwen3", "qwen3:latest", True),
        ("library/Qwen3:0.6B", "qwen3:0.6b", True),
        ("hf.co/Team/Model", "hf.co/Team/Model:latest", True),
        ("qwen3", "qwen3:0.6b", False),
        ("llama3", "llama3.2:latest", False),
    ],
)
def test_ollama_is_ready_only_with_that_very_model(model, listed, found):
    body = json.dumps({"models": [{"name": listed}]}).encode()

    assert ollama.has_model(body, settings_of(MODEL_NAME=model)) is found
