import re

import msgspec
import pytest

from tests.support.profiles import prepare, profile_of, routes_of, sample_of
from workergate.errors import SetupError
from workergate.profiles.schema import FirstOf
from workergate.runtime.paths import CONFIG_DIR

CLEAN = """\
engine_url: http://127.0.0.1:9000
max_concurrency: 2
health:
  route: /health
  relay: true
log:
  ready: [Listening]
routes:
  /run:
    unwrap: object
    workload: {first_of: [steps], default: 20}
    benchmark:
      payload: {Steps: 20}
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("clean", "loose"),
    [
        ("\n", "\r\n"),
        ("engine_url", "\ufeffengine_url"),
        ("\n", " \t\n\n"),
        ("  ", "\t"),
        (": ", ":\t"),
        (" ", "\N{NO-BREAK SPACE}"),
        ("max_concurrency: 2", "Max-Concurrency : '2'"),
        ("max_concurrency: 2", "MAX CONCURRENCY: 2.0"),
        ("http://127.0.0.1:9000", "HTTP://127.0.0.1:9000/"),
        ("/health", "health"),
        ("/run", "run"),
        ("true", "Yes"),
        ("object", "Object"),
        ("[Listening]", "Listening"),
        ("[Listening]", "\n  - Listening\n  -"),
        ("engine_url", "---\n# Mine\nengine_url"),
    ],
)
def test_a_loosely_saved_profile_equals_the_clean_one(write, clean, loose):
    expected = profile_of(ENGINE_PROFILE=write(CLEAN))

    assert profile_of(ENGINE_PROFILE=write(CLEAN.replace(clean, loose))) == expected
    assert expected.routes["/run"].workload == FirstOf(first_of=("steps",), default=20)
    assert expected.routes["/run"].benchmark.payload == {"Steps": 20}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("max_concurrency", "max_concurency", "line 2: 'max_concurency' .* mean max_concurrency"),
        (": 2\n", ": 0\n", "line 2: max_concurrency is '0'; use a whole number of 1 or more"),
        (": 2\n", ": 2\nmax_concurrency: 3\n", "line 3: max_concurrency is already set on line 2"),
        (": 2\n", ": 2\nMax_Concurrency: 3\n", "line 3: max_concurrency is already set"),
        (": 2\n", ":2\n", r"line 3: could not find expected ':' .*line 2"),
        ("http://", "", "line 1: engine_url is '127.0.0.1:9000'; use an address"),
        ("  relay", "\trelay", "line 5: indented with a tab"),
        ("  relay", "relay", "line 5: 'relay' is not a key here"),
        ("true", "maybe", "line 5: relay is 'maybe'; use true or false"),
        ("[Listening]", "[Error: none]", "line 7: ready is a mapping; use .* in quotes"),
        ("[Listening]", "['']", "line 7: ready is empty"),
        ("[Listening]", "[\u201cListening\u201d]", "line 7: .* use straight quotes"),
        ("[Listening]", "[Listening", "line 8: .*line 7"),
        ("/run", "/session/create", "line 9: /session/create cannot be a route"),
        ("object", "sometimes", "line 10: unwrap is 'sometimes'; use one of never, always, object"),
        (", default: 20", "", "line 11: this section has no default"),
        ("{first_of: [steps], default: 20}", ".inf", "line 11: workload is '.inf'; use a number"),
        ("{Steps: 20}", "{a: 1, a: 2}", "line 13: a is already set"),
        ("{Steps: 20}", "{a: .nan}", "line 13: payload .* JSON can hold"),
        ("{Steps: 20}", "&loop {a: *loop}", "line 13: payload .* JSON can hold"),
        ("{Steps: 20}", "{a: !!python/name:os.getcwd ''}", "line 13: could not determine"),
        ("{Steps: 20}", "{a: !!bool perhaps}", "line 13: payload .* JSON can hold"),
        ("log:", "benchmark_route: /walk\nlog:", "line 6: the route '/walk' .* use one of /run"),
        ("log:", "extends: vlm\nlog:", "line 6: extends is 'vlm'; use one of ace, .* vllm"),
        ("unwrap: object", "headers: [authorization]", "line 10: headers .* a credential"),
        ("unwrap: object", "headers: [Transfer-Encoding]", "line 10: headers .* the worker's own"),
        ("unwrap: object", "headers: ['a: b']", "line 10: headers .* a header's name"),
        (CLEAN, "", "line 1: a profile is made of keys"),
        (CLEAN, "- vllm", "line 1: a profile is made of keys"),
        (CLEAN, "description: mine", "serves no route"),
        ("engine_url: http://127.0.0.1:9000", "", "no address; add engine_url"),
        ("  route: /health\n", "", "set MODEL_LOG"),
        ("    benchmark:\n      payload: {Steps: 20}\n", "", "no served route has a benchmark"),
    ],
)
def test_a_wrong_profile_names_the_line_and_the_fix(write, right, wrong, message):
    with pytest.raises(SetupError, match=f"mine.yaml.*{message}"):
        profile_of(ENGINE_PROFILE=write(CLEAN.replace(right, wrong)))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_profile_in_another_encoding_asks_for_utf8(write, encoding):
    with pytest.raises(SetupError, match="save it as UTF-8"):
        profile_of(ENGINE_PROFILE=write(CLEAN.encode(encoding)))


def test_extending_changes_only_what_is_named_and_serves_a_new_route(write):
    path = write("extends: vLLM\nlog: {ready: Up}\nroutes:\n  /mine:\n")
    mine, vllm = profile_of(ENGINE_PROFILE=path, BACKEND="llama"), profile_of(BACKEND="vllm")

    assert mine.log == msgspec.structs.replace(vllm.log, ready=("Up",))
    assert list(mine.routes) == [*vllm.routes, "/mine"]
    assert (mine.name, mine.metrics) == ("mine", vllm.metrics)


def test_a_benchmark_payload_replaces_the_extended_one_whole(write):
    write(CLEAN, "base.yaml")
    path = write("extends: base.yaml\nroutes: {/run: {benchmark: {payload: {size: 1}}}}")

    assert sample_of(routes_of(ENGINE_PROFILE=path)["/run"]) == {"size": 1}


def test_the_null_profile_can_be_extended_without_quotes(write):
    assert profile_of(ENGINE_PROFILE=write("extends: null\nscore: 7")).release_port == 18999


def test_a_loop_of_extends_is_shown(write):
    write("extends: mine.yaml", "other.yaml")

    with pytest.raises(SetupError, match=r"other.yaml, line 1: .*mine.yaml -> other.yaml -> mine"):
        profile_of(ENGINE_PROFILE=write("extends: other.yaml"))


def test_placeholders_are_new_in_each_sample(write):
    payload = "{seed: __RANDOM_INT__, id: a-__RANDOM_INT__, texts: [Say __RANDOM_WORDS_30__]}"
    route = routes_of(ENGINE_PROFILE=write(CLEAN.replace("{Steps: 20}", payload)))["/run"]
    first, second = sample_of(route, seed=1), sample_of(route, seed=2)

    assert type(first["seed"]) is int
    assert first["id"].removeprefix("a-").isdigit()
    assert len(first["texts"][0].split()) == 31
    assert all(first[key] != second[key] for key in first)


def test_an_unknown_placeholder_stops_the_start(write):
    with pytest.raises(SetupError, match=r"mine.yaml, line 13: .* holds __RANDOM_TEXT__; use __R"):
        routes_of(ENGINE_PROFILE=write(CLEAN.replace("Steps: 20", "a: __random_text__")))


def test_the_documented_profiles_load(write):
    page = (CONFIG_DIR.parent / "docs/profiles.md").read_text()
    extending, whole, uploads = re.findall(r"```yaml\n(.*?)```", page, re.S)
    assert profile_of(ENGINE_PROFILE=write(uploads)).routes["/compare"].files == ("photos", "mask")

    assert prepare(routes_of(ENGINE_PROFILE=write(extending))["/tokenize"], {}).workload == 1
    assert sample_of(routes_of(ENGINE_PROFILE=write(whole))["/draw"])["steps"] == 20


def test_a_benchmark_payload_is_read_as_it_is_typed(write):
    typed = {
        "16:9": "16:9",
        "no": "no",
        "On": "On",
        "007": "007",
        "2026-01-01": "2026-01-01",
        "1e-4": 1e-4,
        "-2.5E3": -2500.0,
        ".5": 0.5,
        "1_000": 1000,
        "TRUE": True,
        "~": None,
    }
    path = write(CLEAN.replace("{Steps: 20}", f"{{no: [{', '.join(typed)}]}}"))

    sample = sample_of(routes_of(ENGINE_PROFILE=path)["/run"])

    assert repr(sample) == repr({"no": list(typed.values())})


def test_a_tab_in_a_marker_stays_a_tab(write):
    path = write(
        CLEAN.replace("ready: [Listening]", "ready:\t['INFO\tup', \"a\tb\",\tc\td]\t# why")
    )

    assert profile_of(ENGINE_PROFILE=path).log.ready == ("INFO\tup", "a\tb", "c\td")


def test_a_placeholder_can_have_a_range(write):
    path = write(CLEAN.replace("Steps: 20", "n: __RANDOM_INT_-1_1__"))
    route = routes_of(ENGINE_PROFILE=path)["/run"]

    assert {sample_of(route, seed)["n"] for seed in range(40)} == {-1, 0, 1}
    with pytest.raises(SetupError, match="a lowest and a higher number"):
        routes_of(ENGINE_PROFILE=write(CLEAN.replace("Steps: 20", "n: __RANDOM_INT_9_1__")))


def test_a_v1_at_the_end_of_the_engines_address_is_dropped_only_if_the_routes_have_it(write):
    env = {"MODEL_SERVER_URL": "http://engine/V1/"}

    assert profile_of(BACKEND="vllm", **env).engine_url == "http://engine"
    assert profile_of(ENGINE_PROFILE=write(CLEAN), **env).engine_url == "http://engine/V1"
