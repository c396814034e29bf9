import contextlib
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.profiles import body_of, calls_to_cancel, prepare, rewritten, routes_of, sent
from workergate.errors import PayloadError, SetupError
from workergate.hooks import EngineCall, File, Form, Reply

PROFILE = "extends: vllm\nroutes:\n  /run:\n    {keys}\n"
IMPORTS = "import sys\nfrom workergate.hooks import *\n"


@pytest.fixture
def route_with(tmp_path):
    def load(keys, code, file="mine.py", **env):
        (tmp_path / file).write_text(IMPORTS + code)
        (tmp_path / "mine.yaml").write_text(PROFILE.format(keys=keys))
        return routes_of(ENGINE_PROFILE=tmp_path / "mine.yaml", **env)["/run"]

    return load


def use_every_hook(route):
    request = prepare(route, {"n": 3})
    rewritten(route, Reply(200, b"{}"), request)
    calls_to_cancel(route, request)
    return request


def test_the_workload_is_of_what_parse_returned(route_with):
    route = route_with(
        "parse: mine:hook\n    workload: {first_of: [size.n], default: 1}",
        "def hook(payload, settings): return {'size': payload, 'model': settings.model_name}",
    )

    assert sent(route, {"n": 3}) == {"size": {"n": 3}, "model": "tiny"}
    assert prepare(route, {"n": 3}).workload == 3


def test_a_form_is_weighed_by_its_fields_and_a_name_stays_in_its_header(route_with):
    route = route_with(
        "parse: mine:hook\n    workload: {first_of: [n], default: 1}",
        "def hook(p, s): return Form([('n', '3'), (p['name'], File(p['name'], b'x'))])",
    )
    request = prepare(route, {"name": 'a"\r\nX: y'})

    assert request.workload == 3
    assert b'name="a\\"%0D%0AX: y"; filename="a\\"%0D%0AX: y"\r\n' in body_of(request)


def test_cancel_and_response_hooks_get_the_parsed_payload(route_with):
    route = route_with(
        "cancel: mine:cancel\n    response: mine:respond",
        "def cancel(p, s): return EngineCall('/stop', p)\n"
        "def respond(reply, p, s): return Reply(201, reply.body * p['n'], 'text/plain')",
    )
    request = prepare(route, {"n": 3})

    assert calls_to_cancel(route, request) == [EngineCall("/stop", {"n": 3})]
    assert rewritten(route, Reply(200, b"a"), request) == Reply(201, b"aaa", "text/plain")


@pytest.mark.parametrize(
    ("result", "workload"),
    [("10**400", 1e7), ("float('inf')", 1e7), ("float('nan')", 100), ("-1", 100), ("0", 0)],
)
def test_a_hooks_workload_is_kept_within_bounds(route_with, result, workload):
    route = route_with("workload: mine:hook", f"def hook(p, s): return {result}")

    assert prepare(route, {}).workload == workload


@pytest.mark.parametrize(
    ("key", "result", "message"),
    [
        ("parse", "1 / 0", "raised ZeroDivisionError: division by zero"),
        ("parse", "sys.exit(3)", "raised SystemExit"),
        ("parse", "None", "returned NoneType: it must return a mapping or a Form"),
        ("parse", "{'a': object()}", "returned dict: JSON cannot hold a object"),
        ("parse", "Form([('n', 3)])", "returned Form: its field n must be a str or a File"),
        ("workload", "arguments[0]['size']", "raised KeyError: 'size'"),
        ("workload", "'3'", "returned str: it must return a number"),
        ("workload", "True", "returned bool: it must return a number"),
        ("response", "b'{}'", "returned bytes: it must return a Reply"),
        ("response", "Reply(200, 'text')", "returned Reply: .* whose body is bytes"),
        ("response", "Reply(99, b'')", "returned Reply: .* status from 200 to 599"),
        ("response", r"Reply(200, b'', 'a\r\nb: c')", "returned Reply: .* on one line"),
        ("cancel", "EngineCall('http://other/')", "returned EngineCall: .* path starts with /"),
    ],
)
def test_a_failing_hook_is_named_in_a_payload_error(route_with, key, result, message):
    route = route_with(f"{key}: mine:hook", f"def hook(*arguments): return {result}")

    with pytest.raises(PayloadError, match=f"^the hook mine:hook {message}"):
        use_every_hook(route)


_ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.one_of(
        st.lists(inner | st.tuples(st.text(), inner), max_size=2),
        st.dictionaries(st.text() | st.none(), inner, max_size=2),
        st.builds(Form, inner),
        *(st.builds(kind, inner, inner) for kind in (File, Reply, EngineCall)),
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("key", ["parse", "workload", "response", "cancel"])
def test_whatever_a_hook_returns_or_raises_costs_at_most_its_request(route_with, key):
    route = route_with(f"{key}: any_result:hook", "def hook(*_): return act()", "any_result.py")

    @given(_ANYTHING, st.booleans())
    def check(result, raises):
        def act():
            if raises:
                raise ValueError(result)
            return result

        sys.modules["workergate_hooks_any_result"].act = act
        with contextlib.suppress(PayloadError):
            assert 0 <= use_every_hook(route).workload <= 1e7
            assert not raises

    check()


def test_a_refusal_that_quotes_a_huge_field_is_cut(route_with):
    route = route_with("parse: mine:hook", "def hook(p, s): raise PayloadError(p['prompt'])")

    with pytest.raises(PayloadError, match=r"^a{10000}$"):
        prepare(route, {"prompt": "a" * 1_000_000})


def test_a_hooks_own_refusal_is_passed_on_as_it_is(route_with):
    route = route_with("parse: mine:hook", "def hook(p, s): raise PayloadError('send a prompt')")

    with pytest.raises(PayloadError, match=r"^send a prompt$"):
        prepare(route, {})


@pytest.mark.parametrize(
    ("hook", "code", "message"),
    [
        ("absent:hook", "", "is not there; create .*absent.py"),
        ("mine:hok", "def hook(p, s): pass", "is not in .*mine.py, whose functions are: hook"),
        ("mine:hook", "def hook(:", r"cannot be imported: SyntaxError: .*\(mine.py, line 3\)"),
        ("mine:hook", "import no_such_library", "cannot be imported: .* 'no_such_library'"),
        ("mine:hook", "def hook(p): pass", r"has other arguments; .*\(payload, settings\)"),
        ("mine:hook", "async def hook(p, s): yield", "is async"),
    ],
)
def test_an_unusable_hook_stops_the_start_and_names_its_line(route_with, hook, code, message):
    with pytest.raises(SetupError, match=f"mine.yaml, line 4: the hook {hook} {message}"):
        route_with(f"parse: {hook}", code)


def test_a_hook_that_cannot_be_awaited_may_not_be_async(route_with):
    with pytest.raises(SetupError, match="is async; use a plain def, except for parse"):
        route_with("cancel: mine:hook", "async def hook(p, s): pass")


def test_a_failing_benchmark_hook_stops_the_start(route_with):
    with pytest.raises(SetupError, match="no benchmark payload for /run: the hook mine:hook"):
        route_with("benchmark: {payload: mine:hook}", "def hook(a, b): 1", BENCHMARK_ROUTE="/run")


def test_a_hook_file_may_have_a_standard_modules_name_and_import_its_neighbour(
    route_with, tmp_path
):
    (tmp_path / "neighbour_of_hooks.py").write_text("SIZE = 9")
    code = "from neighbour_of_hooks import SIZE\ndef hook(p, s): return SIZE"

    assert prepare(route_with("workload: code.py:hook", code, file="code.py"), {}).workload == 9


@pytest.mark.parametrize("kind", ["ValueError", "PayloadError"])
def test_a_hooks_error_text_holds_no_secret(route_with, monkeypatch, kind):
    monkeypatch.setenv("HF_TOKEN", "hf_hushhush")
    text = "f'{s.engine_api_key} {s.redis_url} hf_hushhush {s}'"
    secrets = {"ENGINE_API_KEY": "hush-1", "MASTER_TOKEN": "hush-2", "REDIS_URL": "redis://:hush@a"}
    route = route_with("parse: mine:hook", f"def hook(p, s): raise {kind}({text})", **secrets)

    with pytest.raises(PayloadError, match="<key> <key> <key> Settings") as caught:
        prepare(route, {})

    assert "hush" not in str(caught.value)


def test_a_cancel_hook_that_yields_is_sent_each_reply(route_with):
    code = "def hook(p, s):\n  reply = yield EngineCall('/a', method='GET')\n"
    route = route_with("cancel: mine:hook", f"{code}  yield EngineCall('/b', reply.status)")

    assert calls_to_cancel(route, prepare(route, {})) == [
        EngineCall("/a", method="GET"),
        EngineCall("/b", 404),
    ]
