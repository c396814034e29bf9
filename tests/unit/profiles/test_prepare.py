import contextlib
import json
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.profiles import (
    OPENAI_ROUTES,
    body_of,
    prepare,
    routes_of,
    sample_of,
    sent,
)
from workergate.errors import PayloadError
from workergate.profiles.loader import built_in_names

VLLM = routes_of(BACKEND="vllm", OPENAI_ROUTES=",".join(OPENAI_ROUTES))
COMPLETIONS, CHAT = VLLM["/v1/completions"], VLLM["/v1/chat/completions"]
OLLAMA = routes_of(BACKEND="ollama")
UNCHANGED_JOB = '{"input":{"request_id":"%s","return_outputs_as_base64":true,%s}}'
# Routes that are alike in several profiles are tried once.
EVERY_ROUTE = {
    repr(route.spec): pytest.param(route, id=f"{name}{path}")
    for name in built_in_names()
    for path, route in (VLLM if name == "vllm" else routes_of(BACKEND=name)).items()
}.values()


def test_the_payload_reaches_the_engine_byte_for_byte():
    raw = b'{ "prompt":"\\u00e9\xff",\n"n": 1.0, "seed": 1e999, "input": null }'

    assert body_of(prepare(COMPLETIONS, raw)) == raw


@pytest.mark.parametrize("padding", [1, 600_000])
@pytest.mark.parametrize(
    "wrapping", [b'{"input":%b}', b'{ "input" : %b, "id": {}}', b'{"id": 1, "input": %b}']
)
def test_input_is_unwrapped_byte_for_byte(wrapping, padding):
    inner = b'{"max_tokens" : 7, "prompt": "%b"}' % (b"a" * padding)
    request = prepare(COMPLETIONS, wrapping % inner)

    assert (body_of(request), request.workload) == (inner, 7)


def test_an_input_that_is_the_text_itself_is_not_unwrapped():
    assert sent(VLLM["/v1/embeddings"], {"input": "hi"}) == {"input": "hi"}
    assert sent(VLLM["/v1/embeddings"], {"input": {"input": "hi"}}) == {"input": "hi"}


@pytest.mark.parametrize("wrapping", [b"%b", b'{"input":%b}', b'{"id":1,"input":%b}'])
def test_a_large_payload_is_not_copied(wrapping):
    raw = msgspec.Raw(wrapping % (b'{"image":"%b"}' % (b"A" * 5_000_000)))
    tracemalloc.start()
    try:
        COMPLETIONS.prepare(raw)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("backend", "path", "template", "copies"),
    [
        ("ollama", "/api/chat", '{"model":"a","messages":[{"images":["TEXT"]}]}', 0),
        ("ollama", "/api/generate", '{"prompt":"TEXT"}', 1),
        ("tgi", "/generate", '{"parameters":{"max_new_tokens":"TEXT"}}', 0),
        ("comfyui-json", "/generate/sync", '{"input":{"request_id":"TEXT"}}', 0),
        ("comfyui-json", "/generate/sync", UNCHANGED_JOB % ("a", '"modifier":"TEXT"'), 0),
        (
            "comfyui-json",
            "/generate/sync",
            UNCHANGED_JOB % ("b", '"workflow_json":{"1":{"class_type":"TEXT"}}'),
            0,
        ),
        ("comfyui-json", "/generate/sync", '{"input":{"modifications":{"width":"TEXT"}}}', 2),
        ("comfyui", "/prompt", '{"prompt":"TEXT","width":1,"height":1,"steps":1,"seed":1}', 1),
    ],
)
def test_a_long_text_is_copied_only_to_rewrite_the_payload(backend, path, template, copies):
    route = routes_of(BACKEND=backend)[path]
    raw = template.replace("TEXT", "a" * 5_000_000 + "\N{GRINNING FACE}").encode()
    tracemalloc.start()
    try:
        with contextlib.suppress(PayloadError):
            prepare(route, raw)
        # msgspec reserves half as much again as it writes, and never touches that.
        assert tracemalloc.get_traced_memory()[1] < (1.5 * copies + 0.1) * len(raw)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("model", [b"", b'"model":null,', b'"model":"",'])
def test_the_model_is_added_where_the_engine_needs_it_and_nothing_is_encoded_again(model):
    body = body_of(prepare(OLLAMA["/v1/completions"], b'{%b"prompt":["\\u00e9", 1.0]}' % model))

    assert json.loads(body)["model"] == "tiny"
    assert b'["\\u00e9", 1.0]' in body


def test_a_clients_own_model_is_kept():
    assert sent(OLLAMA["/api/chat"], {"model": "other"}) == {"model": "other"}


@pytest.mark.parametrize(
    ("max_tokens", "workload"),
    [
        *[(b"70", 70), (b"0", 0), (b"2.5", 2.5), (b'"70"', 70), (b"1e300", 1e7), (b"9" * 30, 1e7)],
        *[(odd, 16) for odd in (b"-1", b"true", b"null", b'"many"', b'"nan"', b"[7]", b"1e999")],
    ],
)
def test_max_tokens_counts_if_it_is_a_usable_number(max_tokens, workload):
    assert prepare(COMPLETIONS, b'{"max_tokens":%b}' % max_tokens).workload == workload


@pytest.mark.parametrize("prompt", [{"prompt": "What are these?"}, {}])
def test_ollamas_pictures_belong_to_one_prompt(prompt):
    size = prepare(OLLAMA["/api/generate"], prompt | {"images": ["A" * 2000] * 4}).size

    assert (size.prompts, size.answers, size.files) == (1, 1, 4)


def test_chat_prefers_max_completion_tokens():
    assert prepare(CHAT, {"max_tokens": 1, "max_completion_tokens": 2}).workload == 2
    assert prepare(CHAT, {"max_tokens": 1, "max_completion_tokens": None}).workload == 1


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"[]", "the payload must be a JSON object"),
        (b'{"input": "hi"}', "input must be a JSON object"),
        (b'{"\xff": 1}', "the payload cannot be read"),
        (b'{"a":%b%b}' % (b"[" * 50_000, b"]" * 50_000), "the payload cannot be read"),
        (b"{%b}" % b",".join(b'"%d":0' % n for n in range(99_999)), "more than 10,000 fields"),
        (b'{"%b":0}' % (b"a" * 1_000_000), "names of its fields take more than 1,000,000 bytes"),
        (b'{"n":[%b0]}' % (b"[]," * 100_000), "n is longer than 65,536 bytes"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_an_unusable_payload_is_refused_with_its_cause(raw, message):
    with pytest.raises(PayloadError, match=message):
        prepare(VLLM["/v1/images/generations"], raw)


_NAMES = """
    input model max_tokens max_completion_tokens n_predict messages parameters max_new_tokens
    options num_predict query documents queries items text_1 ref_audio references audio_path file
    filename image mask url n size width height seconds fps num_frames num_outputs_per_prompt
    input_reference image_reference image_url request_id prompt steps seed custom_fields workflow
    max_response_tokens
"""
_ODD_VALUES = [
    *(b"null", b"true", b"-1", b"0", b"3", b"1e308", b"1e-320", b"1e999", b"9" * 400, b"9" * 5000),
    *(b'""', b'"\xff"', b'"nan"', b'"1e308x1e308"', b'"1e-320x1e-320"', b'"-5x5"', b'"a.wav"'),
    *(b'"UklGRg=="', b'"data:,"', b'"http://["', b'"\\u0000\\r\\n"', b"[" * 400 + b"]" * 400),
]


def _object(fields):
    return b"{%b}" % b",".join(b'"%b":%b' % (name.encode(), raw) for name, raw in fields.items())


def _objects(values):
    return st.dictionaries(st.sampled_from(_NAMES.split()), values, max_size=5)


_VALUES = st.recursive(
    st.sampled_from(_ODD_VALUES),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: b"[%b]" % b",".join(items))
        | _objects(inner).map(_object)
    ),
    max_leaves=4,
)


def assert_weighed_or_refused(route, raw):
    try:
        outcome = prepare(route, raw).workload
    except PayloadError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert "the hook" not in outcome, "a built-in hook broke instead of refusing"
    else:
        assert type(outcome) is float
        assert 0 <= outcome <= 1e7


def _valid_fields(route):
    """So that odd values get past the checks for required fields."""
    valid = {"file": "UklGRg==", "image": "UklGRg==", "custom_fields": {}, "workflow": {}}
    if route.spec.benchmark:
        valid = dict(sample_of(route, scale=0.02)) | valid
    return {name: json.dumps(value).encode() for name, value in valid.items()}


_VALID = [(param.values[0], _valid_fields(param.values[0])) for param in EVERY_ROUTE]


@settings(max_examples=100)
@given(_objects(_VALUES))
def test_any_object_is_weighed_within_bounds_or_refused(fields):
    for route, valid in _VALID:
        assert_weighed_or_refused(route, _object(fields))
        assert_weighed_or_refused(route, _object(valid | fields))


@settings(max_examples=50)
@given(st.binary() | _VALUES)
def test_any_bytes_are_weighed_within_bounds_or_refused(raw):
    for route, _ in _VALID:
        assert_weighed_or_refused(route, raw)


@pytest.mark.parametrize("route", [p for p in EVERY_ROUTE if p.values[0].spec.benchmark])
def test_samples_never_repeat_and_a_shorter_one_never_weighs_more(route):
    full, other, short = sample_of(route), sample_of(route, seed=1), sample_of(route, scale=0.02)

    assert full != other
    assert 0 < prepare(route, short).workload <= prepare(route, full).workload
