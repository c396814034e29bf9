import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from workergate.bus.signals import Costs, Limits
from workergate.profiles.loader import load_profile
from workergate.settings import read_settings
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_bencher.measure.report import Report
from workergate_bencher.score.files import (
    DETAILS_FILE,
    SCORE_FILE,
    load_report,
    report_for_model,
    report_for_setup,
    save_report,
)

FIRST_RELEASE = Path(__file__).parents[2] / "samples/format-1"


def worker_of(state_dir="/s", **env):
    env = {"BACKEND": "vllm", "MODEL_NAME": "a", "STATE_DIR": str(state_dir)} | env
    return load_profile(read_settings(env)), read_settings(env)


def loaded(state_dir, **env):
    return load_report(*worker_of(state_dir, **env))


REPORT = Report(score=123.5, fingerprint=fingerprint(*worker_of()), limits=Limits(load=9))


@pytest.mark.parametrize(
    "content", [b"12.5", b"12.5\n", b"\xef\xbb\xbf 12.5\r\n", b"\n1.25e1\nmore"]
)
def test_score_without_a_fingerprint_is_trusted(tmp_path, content):
    (tmp_path / SCORE_FILE).write_bytes(content)

    assert loaded(tmp_path).score == 12.5


@pytest.mark.parametrize("content", [b"", b"fast", b"0", b"-3", b"nan", b"inf", b"\xff\xfe1"])
def test_unreadable_score_is_measured_again(tmp_path, content, caplog):
    (tmp_path / SCORE_FILE).write_bytes(content)

    assert loaded(tmp_path) is None
    assert SCORE_FILE in caplog.text


def test_saved_report_comes_back_and_its_score_is_a_bare_number(tmp_path):
    save_report(tmp_path, REPORT)

    assert (tmp_path / SCORE_FILE).read_text() == "123.5"
    assert loaded(tmp_path, BENCHMARK_SECONDS="5") == REPORT


def test_a_score_with_costs_is_kept_for_the_measured_mode_only(tmp_path):
    save_report(tmp_path, report := replace(REPORT, costs=Costs(score=123.5, saturating=4)))

    assert loaded(tmp_path) == report
    assert loaded(tmp_path, WORKLOAD_MODE="requested") is None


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

    assert loaded(tmp_path, **change) is None


def test_another_gpu_is_measured_again(tmp_path):
    save_report(tmp_path, replace(REPORT, fingerprint=replace(REPORT.fingerprint, gpus=("Old",))))

    assert loaded(tmp_path) is None


@pytest.mark.parametrize("details", ["{", '{"version": 2, "score": 1}'])
def test_details_that_cannot_be_understood_are_measured_again(tmp_path, details):
    save_report(tmp_path, REPORT)
    (tmp_path / DETAILS_FILE).write_text(details)

    assert loaded(tmp_path) is None


def test_score_edited_by_hand_wins_and_keeps_the_limits(tmp_path):
    save_report(tmp_path, REPORT)
    (tmp_path / SCORE_FILE).write_text("7")

    assert loaded(tmp_path) == replace(REPORT, score=7)


def test_without_a_model_name_the_engines_own_word_decides(tmp_path):
    save_report(tmp_path, REPORT)
    report = loaded(tmp_path, MODEL_NAME="")

    assert report_for_model(report, "a", tmp_path) == REPORT
    assert report_for_model(report, "b", tmp_path) is None


def test_a_score_that_names_no_model_becomes_that_of_the_first_one_seen(tmp_path):
    save_report(tmp_path, replace(REPORT, fingerprint=replace(REPORT.fingerprint, model="")))
    (tmp_path / SCORE_FILE).write_text("7")

    assert report_for_model(loaded(tmp_path, MODEL_NAME=""), "a", tmp_path).score == 7

    assert loaded(tmp_path) == replace(REPORT, score=7)
    assert json.loads((tmp_path / DETAILS_FILE).read_text())["score"] == 123.5


def test_a_score_takes_on_the_setup_that_it_lacks_and_then_notices_a_change(tmp_path, caplog):
    def for_setup(**setup):
        return report_for_setup(loaded(tmp_path), setup, *worker_of(tmp_path))

    save_report(tmp_path, REPORT)
    (tmp_path / SCORE_FILE).write_text("7")

    assert for_setup(version="1").score == for_setup(total_slots="16").score == 7
    assert json.loads((tmp_path / DETAILS_FILE).read_text())["score"] == 123.5
    (tmp_path / SCORE_FILE).write_text("123.5")
    assert for_setup(version="2") is for_setup(version="1", total_slots="1") is None
    assert "the engine's total_slots changed from '16' to '1'" in caplog.text


def test_an_edited_number_outlasts_a_change_of_the_setup_but_an_unsaved_score_does_not(
    tmp_path, caplog
):
    report = replace(REPORT, fingerprint=replace(REPORT.fingerprint, engine={"image": "a"}))
    save_report(tmp_path, report)
    (tmp_path / SCORE_FILE).write_text("7")
    unsaved = replace(report, score=9, measured_at=1)

    assert report_for_setup(loaded(tmp_path), {"image": "b"}, *worker_of(tmp_path)).score == 7
    assert "image changed from 'a' to 'b', but the number" in caplog.text
    assert report_for_setup(unsaved, {"image": "b"}, *worker_of(tmp_path)) is None


def test_a_kill_while_saving_leaves_no_score_that_looks_edited(tmp_path, monkeypatch):
    def replace_only_the_details(draft, path):
        if path.name == SCORE_FILE:
            raise SystemExit
        draft.rename(path)

    save_report(tmp_path, REPORT)
    monkeypatch.setattr(Path, "replace", replace_only_the_details)
    with pytest.raises(SystemExit):
        save_report(tmp_path, replace(REPORT, score=9))

    assert loaded(tmp_path) is None


def test_a_full_disk_leaves_the_old_score(tmp_path, monkeypatch):
    def no_room(descriptor):
        raise OSError("No space left on device")

    save_report(tmp_path, REPORT)
    monkeypatch.setattr("os.fsync", no_room)
    with pytest.raises(OSError, match="No space"):
        save_report(tmp_path, replace(REPORT, score=9))

    assert loaded(tmp_path) == REPORT


def test_a_bare_number_holds_for_any_setup(tmp_path):
    (tmp_path / SCORE_FILE).write_text("7")

    for version in "12":
        setup = {"version": version}
        assert report_for_setup(loaded(tmp_path), setup, *worker_of(tmp_path)).score == 7
    assert not (tmp_path / DETAILS_FILE).exists()


@pytest.mark.parametrize(
    ("env", "profile", "max_concurrency"),
    json.loads((FIRST_RELEASE / "fingerprints.json").read_text()),
    ids=str,
)
def test_a_score_stored_in_format_1_is_still_used(tmp_path, env, profile, max_concurrency):
    shutil.copy(FIRST_RELEASE / "has_benchmark", tmp_path / SCORE_FILE)
    details = json.loads((FIRST_RELEASE / "has_benchmark.json").read_text())
    details["fingerprint"] |= {"profile": profile, "max_concurrency": max_concurrency}
    details["fingerprint"]["gpus"] = REPORT.fingerprint.gpus
    (tmp_path / DETAILS_FILE).write_text(json.dumps(details))
    env = env | {"MODEL_NAME": details["fingerprint"]["model"]}

    assert loaded(tmp_path, **env).score == details["score"]
    assert not loaded(tmp_path, **env).is_first
    assert loaded(tmp_path, **env, BENCHMARK_TEST_STEPS="5") is None


@pytest.mark.parametrize("change", [{"BENCHMARK_SECONDS": "30"}, {"WORKLOAD_MODE": "requested"}])
def test_a_first_score_stays_one_and_does_not_do_where_a_full_one_is_wanted(tmp_path, change):
    save_report(tmp_path, replace(REPORT, is_first=True))

    assert loaded(tmp_path).is_first
    assert loaded(tmp_path, **change) is None

    (tmp_path / SCORE_FILE).write_text("77")
    assert loaded(tmp_path, **change).score == 77
