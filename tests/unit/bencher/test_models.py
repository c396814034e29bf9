"""These tests use model listings in the shape that each engine gives them."""

import json

import pytest

from workergate.profiles.schema import Profile
from workergate.settings import read_settings
from workergate_bencher.engine.models import offered_models, parse_listing
from workergate_bencher.state import State

OLLAMA = [{"id": "Smol:latest"}, {"id": "b:70b"}, {"id": "a:1b"}]
VLLM = [
    {"id": "chat", "root": "org/base", "parent": None, "max_model_len": 4096},
    {"id": "default", "root": "org/base", "parent": None, "max_model_len": 4096},
    {"id": "sql", "root": "/loras/sql", "parent": "chat", "max_model_len": None},
    {"id": "law", "root": "/loras/law", "parent": "org/base", "max_model_len": None},
]
ALL_OF_VLLM = dict.fromkeys(["chat", "default", "sql", "law"], 4096)
LLAMA = [{"id": "one", "aliases": ["one", "two"], "meta": {"n_ctx": 512, "n_ctx_train": 8192}}]
CASES = {
    "another model on the disk": (OLLAMA, "a:1b", {"a:1b": None}),
    "with the tag": (OLLAMA, "Smol:latest", {"Smol:latest": None, "Smol": None}),
    "without the tag": (OLLAMA, "Smol", {"Smol": None, "Smol:latest": None}),
    "in another case": (OLLAMA, "smol", {"smol": None, "Smol:latest": None, "Smol": None}),
    "not pulled yet": (OLLAMA, "c:3b", {"c:3b": None}),
    "names and adapters": (VLLM, "chat", ALL_OF_VLLM),
    "a later name": (VLLM, "default", {"default": 4096} | ALL_OF_VLLM),
    "an adapter's name": (VLLM, "sql", {"sql": 4096} | ALL_OF_VLLM),
    "the weights' name": (VLLM, "org/base", {"org/base": 4096} | ALL_OF_VLLM),
    "another model's adapter": (
        [*VLLM, {"id": "other", "max_model_len": 99}, {"id": "its", "parent": "other"}],
        "other",
        {"other": 99, "its": 99},
    ),
    "aliases": (LLAMA, "two", {"two": 512, "one": 512}),
    "the engine's own word": (LLAMA, "mine", {"mine": 512}),
    "one of several, unknown": ([*LLAMA, *VLLM], "mine", {"mine": None}),
    "fields of another meaning": ([{"id": "a", "meta": "x", "root": 1}], "a", {"a": None}),
}


def listing(entries):
    return parse_listing(json.dumps({"object": "list", "data": entries}).encode())


@pytest.mark.parametrize(("entries", "name", "offered"), CASES.values(), ids=CASES)
def test_only_the_workers_own_model_is_offered(entries, name, offered):
    assert list(offered_models(listing(entries), name).items()) == list(offered.items())


def test_without_a_name_the_first_model_stays_while_it_is_listed():
    state = State(read_settings({}), Profile(engine_url="http://engine"), None)

    state.record_models(listing(OLLAMA[1:]))
    state.record_models(listing(OLLAMA))
    assert list(state.models) == ["b:70b"]

    state.record_models(listing(VLLM))
    assert state.models == ALL_OF_VLLM
