"""worker.py, where it cannot start or has a choice to make. e2e runs it as a template does."""

import shutil
import socket
import sys
from pathlib import Path

import worker as script
from tests.support.waiting import HOST, until


async def test_a_start_that_fails_stays_and_repeats_why(make_worker, control_plane):
    worker, message = make_worker(PATH="/no-programs"), "cannot install redis-server (apt-get: No"

    worker.spawn([sys.executable, script.__file__])

    await until(lambda: len(control_plane.statuses) == 2)
    assert worker.process.poll() is None
    assert all(status["error_msg"].startswith(message) for status in control_plane.statuses)
    assert "Traceback" not in worker.output()


async def test_a_start_that_fails_for_a_while_succeeds_in_the_end(make_worker, control_plane):
    worker = make_worker()
    with socket.create_server((HOST, worker.port)):
        worker.spawn([sys.executable, script.__file__])
        assert "WORKER_PORT" in await until(control_plane.error)

    await until(control_plane.is_ready)


async def test_requirements_that_cannot_be_installed_are_reported_without_any_of_them(
    make_worker, control_plane, tmp_path
):
    clone = Path(shutil.copy(script.__file__, tmp_path))
    for folder in ("workergate", "cli"):
        shutil.copytree(script.CLONE / folder, tmp_path / folder)
    (tmp_path / "requirements.txt").write_text("aiohttp<1\n")
    worker = make_worker(PIP_NO_INDEX="1", UV_OFFLINE="1")

    worker.spawn([sys.executable, "-S", clone])  # with no package but the standard library

    assert (await until(control_plane.error)).startswith(f"cannot install {tmp_path}/requirements")
    assert worker.process.poll() is None


def test_the_pyworkers_score_is_taken_once_and_never_replaces_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "CLONE", tmp_path)
    (tmp_path / ".has_benchmark").write_text("12.5")
    fresh, measured = tmp_path / "fresh/.has_benchmark", tmp_path / "measured/.has_benchmark"
    measured.parent.mkdir()
    measured.write_text("80")

    script.adopt_score(fresh.parent)
    script.adopt_score(measured.parent)
    assert (fresh.read_text(), measured.read_text()) == ("12.5", "80")

    fresh.unlink()
    script.adopt_score(fresh.parent)
    assert not fresh.exists()


def test_the_scripts_certificate_is_used_only_if_it_asked_for_one(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "VAST_CERTIFICATE", tmp_path / "instance.crt")
    monkeypatch.setenv("USE_SSL", "true")
    assert not script.script_left_certificate()

    script.VAST_CERTIFICATE.touch()
    assert script.script_left_certificate()

    monkeypatch.setenv("USE_SSL", "True")
    assert not script.script_left_certificate()
