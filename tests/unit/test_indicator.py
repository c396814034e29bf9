import pytest
from msgspec.structs import replace

from workergate.profile_loader import load_profile
from workergate.settings import read_settings
from workergate.signals import Limits
from workergate_bencher.indicator import (
    DETAILS_FILE,
    SCORE_FILE,
    fingerprint,
    load_report,
    save_report,
)
from workergate_bencher.report import Report


def fingerprint_of(**env):
    settings = read_settings({"BACKEND": "vllm", "MODEL_NAME": "a", "STATE_DIR": "/s"} | env)
    return fingerprint(load_profile(settings), settings)


REPORT = Report(score=123.5, fingerprint=fingerprint_of(), limits=Limits(load=9))


@pytest.mark.parametrize(
    "content", [b"12.5", b"12.5\n", b"\xef\xbb\xbf 12.5\r\n", b"\n1.25e1\nmore"]
)
def test_score_without_a_fingerprint_is_trusted(tmp_path, content):
    (tmp_path / SCORE_FILE).write_bytes(content)

    assert load_report(tmp_path, fingerprint_of()).score == 12.5


@pytest.mark.parametrize("content", [b"", b"fast", b"0", b"-3", b"nan", b"inf", b"\xff\xfe1"])
def test_unreadable_score_is_measured_again(tmp_path, content, caplog):
    (tmp_path / SCORE_FILE).write_bytes(content)

    assert load_report(tmp_path, fingerprint_of()) is None
    assert SCORE_FILE in caplog.text


def test_saved_report_comes_back_and_its_score_is_a_bare_number(tmp_path):
    save_report(tmp_path, REPORT)

    assert (tmp_path / SCORE_FILE).read_text() == "123.5"
    assert load_report(tmp_path, fingerprint_of(BENCHMARK_SECONDS="5")) == REPORT


@pytest.mark.parametrize(
    "change",
    [
        {"MODEL_NAME": "b"},
        {"BACKEND": "llama"},
        {"BENCHMARK_ROUTE": "/v1/embeddings"},
        {"BENCHMARK_TEST_STEPS": "5"},
        {"BENCHMARK_JSON_PATH": __file__},
        {"BENCHMARK_MODE": "fixed"},
        {"MAX_CONCURRENCY": "2"},
        {"SLO_TTFT_SECONDS": "2"},
    ],
)
def test_changed_setting_is_measured_again(tmp_path, change):
    save_report(tmp_path, REPORT)

    assert load_report(tmp_path, fingerprint_of(**change)) is None


def test_another_gpu_is_measured_again(tmp_path):
    save_report(tmp_path, REPORT)

    assert load_report(tmp_path, replace(fingerprint_of(), gpus=("Another",))) is None


@pytest.mark.parametrize("details", ["{", '{"version": 2, "score": 1}'])
def test_details_that_cannot_be_understood_are_measured_again(tmp_path, details):
    save_report(tmp_path, REPORT)
    (tmp_path / DETAILS_FILE).write_text(details)

    assert load_report(tmp_path, fingerprint_of()) is None


def test_score_edited_by_hand_wins_and_keeps_the_limits(tmp_path):
    save_report(tmp_path, REPORT)
    (tmp_path / SCORE_FILE).write_text("7")

    assert load_report(tmp_path, fingerprint_of()) == replace(REPORT, score=7)
