"""These tests run the logs and metrics of real engines through their profiles."""

from pathlib import Path

import pytest
from msgspec.structs import asdict

from tests.support.profiles import profile_of
from workergate.bus.signals import TokenCounts
from workergate.payloads.reply_errors import holds_error
from workergate_bencher.engine.lifecycle import Lifecycle
from workergate_bencher.engine.log_reader import find_lines
from workergate_bencher.engine.metrics import Reading, parse_metrics
from workergate_bencher.engine.model_log import markers_of
from workergate_bencher.engine.probe import Probe, ProbeStatus

SAMPLES = Path(__file__).parents[2] / "samples"
PASSED, FAILED, REFUSED = (Probe(answer, "no") for answer in ProbeStatus)
WARNING = "(EngineCore pid=70) WARNING 01-02 03:04:05 [start.py:9] "


def log(name):
    return (SAMPLES / "logs" / f"{name}.log").read_bytes()


def after(backend, *story, line_by_line=True, **env):
    """Each step is a probe's result, or text that reaches the log."""
    profile = profile_of(BACKEND=backend, **env)
    lifecycle, now = Lifecycle(profile, 0), 0
    for step in story:
        if isinstance(step, Probe):
            lifecycle.on_probe(step, now)
            lifecycle.update_phase(now)
            continue
        for piece in step.splitlines(keepends=True) if line_by_line else [step]:
            now += 0.001
            for line in find_lines(piece, markers_of(profile)):
                lifecycle.on_log_line(line, now)
            lifecycle.update_phase(now)
    return lifecycle


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("vllm", "vllm-startup"),
        ("llama", "llama-startup"),
        ("comfyui-json", "comfyui-wrapper-refused-workflows"),
    ],
)
def test_a_healthy_start_is_no_error(backend, name):
    lifecycle = after(backend, REFUSED, log(name), FAILED)

    assert (lifecycle.error, lifecycle.ready_line_seen) == ("", True)


@pytest.mark.parametrize("backend", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("prefix", ["", WARNING, WARNING.replace("WARNING", "ERROR")])
def test_a_traceback_that_the_engine_survives_is_no_error(backend, prefix):
    lines = (
        "Traceback (most recent call last):",
        '  File "a.py", line 7, in <module>',
        "OSError: x",
    )

    assert not after(backend, REFUSED, "".join(f"{prefix}{n}\n" for n in lines).encode()).error


def test_a_templates_own_traceback_marker_spares_warnings_and_reports_the_exception():
    env = {"MODEL_ERROR_LOG_MSGS": "Traceback (most recent call last):"}
    warning = f"{WARNING}Traceback (most recent call last):\n{WARNING}OSError: harmless\n".encode()
    crash = b"Traceback (most recent call last):\nValueError: too long\n"

    assert not after("vllm", REFUSED, warning, **env).error
    assert after("vllm", warning, crash, **env).error == "the model log says: ValueError: too long"


@pytest.mark.parametrize(
    ("backend", "name", "cause"),
    [
        ("vllm", "vllm-startup-failure", "ValidationError: 1 validation error for ModelConfig"),
        ("llama", "llama-missing-model", "failed to load model from nope.gguf"),
    ],
)
def test_a_failed_start_is_reported_with_its_own_cause(backend, name, cause):
    error = after(backend, REFUSED, log(name)).error

    assert cause in error
    assert "Traceback" not in error


def test_a_message_that_goes_on_in_the_next_line_is_whole():
    error = after("vllm", REFUSED, log("vllm-startup-failure"), line_by_line=False).error

    assert "max_model_len (999999) is greater" in error


@pytest.mark.parametrize("probe", [FAILED, REFUSED])
def test_a_dead_core_fails_the_engine_at_the_first_probe_that_agrees(probe):
    story = ("vllm", log("vllm-startup"), PASSED, log("vllm-core-killed"))

    assert after(*story).needs_probe
    assert not after(*story, PASSED).error
    assert "EngineDeadError: EngineCore encountered an issue" in after(*story, probe).error


@pytest.mark.parametrize("backend", ["vllm", "sglang", "llama", "trtllm", "tgi", "ollama", "wan"])
def test_no_marker_that_a_client_gets_into_the_log_stops_a_healthy_engine(backend):
    markers = markers_of(profile_of(BACKEND=backend)).values()
    ready = f"{profile_of(BACKEND=backend).log.ready[0]}\n".encode()

    for marker in (marker for kind in markers for marker in kind):
        lifecycle = after(backend, ready, PASSED, f"id: x\n{marker}\n".encode())
        lifecycle.update_phase(now=5)
        assert lifecycle.phase == "ready", marker


def test_without_a_health_route_a_profiles_fatal_line_has_the_engine_asked(tmp_path):
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nhealth: {route: null}\nlog: {fatal: ['exited: gpu']}")
    serving = ("", log("vllm-startup"), PASSED)

    lifecycle = after(*serving, b"WARN exited: gpu\n", PASSED, ENGINE_PROFILE=profile)

    assert (lifecycle.error, lifecycle.needs_test_request) == ("", True)


@pytest.mark.parametrize(
    ("reply", "failed"),
    [
        ((SAMPLES / "vllm-stream-cut-by-crash.sse").read_bytes(), True),
        ((SAMPLES / "llama-chat-stream.sse").read_bytes(), False),
        (b'{"response":"a"}\n{"error":"model runner has unexpectedly stopped"}\n', True),
        (b'data:{"error":"Model is overloaded","error_type":"overloaded"}\n\n', True),
        (b'error: {"code":500,"message":"context is full"}\n\n', True),
        (b"event: error\r\ndata: too slow\r\n\r\n", True),
        (b'{\n "id": "a",\n "status": "failed"\n}', True),
        (b'{"error": null, "status": "completed", "output": [{"error": "too large"}]}', False),
        (b'{"status": "failed", "took": NaN}', True),
        (b'data: {"error": "bad \\ud83d"}\n\n', True),
        (b'{"error": 0.03}', False),
        (b'data: {"choices":[{"text":"\\n{\\"error\\": \\"x\\"}\\nevent: error\\n"}]}\n\n', False),
    ],
    ids=lambda each: str(each)[-30:],
)
def test_a_failure_inside_a_200_is_found_wherever_the_reply_is_cut(reply, failed):
    assert {holds_error([reply[:at], reply[at:]]) for at in range(len(reply))} == {failed}


@pytest.mark.parametrize(
    ("backend", "name", "reading"),
    [
        (
            "vllm",
            "vllm-metrics-busy",
            Reading(waiting=24, running=8, kv_usage=8 / 181, progress=2942),
        ),
        ("llama", "llama-metrics", Reading(waiting=4, running=4, progress=276)),
    ],
)
def test_the_metrics_have_the_profiles_names(backend, name, reading):
    page = (SAMPLES / f"{name}.txt").read_text()

    found = parse_metrics(page, profile_of(BACKEND=backend).metrics)

    assert asdict(found) | {"tokens": None} == pytest.approx(asdict(reading))
    assert found.tokens == (
        TokenCounts(prompt=2197, cached=0, answer=745) if backend == "vllm" else None
    )
