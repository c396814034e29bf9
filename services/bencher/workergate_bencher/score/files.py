"""The stored score: `.has_benchmark`, a bare number as Vast's worker writes it, and our details."""

import contextlib
import logging
import math
from pathlib import Path

import msgspec
from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.schema import Profile
from workergate.runtime.files import read_user_text, replace_file
from workergate.settings import Settings
from workergate_bencher.engine.setup import Setup, changes
from workergate_bencher.measure.fingerprint import changed, difference, fingerprint
from workergate_bencher.measure.report import FORMAT_VERSION, Fingerprint, Report

log = logging.getLogger(__name__)

SCORE_FILE = ".has_benchmark"
DETAILS_FILE = ".has_benchmark.json"


def load_report(profile: Profile, settings: Settings) -> Report | None:
    """None if the engine has to be measured."""
    if not (settings.state_dir / SCORE_FILE).exists():
        return None
    try:
        return _usable_report(profile, settings)
    except (SetupError, ValueError) as cause:
        log.warning("measuring again: %s", cause)
        return None


def report_for_model(report: Report, model: str, state_dir: Path) -> Report | None:
    """None if it is another model's. One that names no model is this one's from now on."""
    if report.fingerprint is None or report.fingerprint.model == model:
        return report
    if report.fingerprint.model:
        log.warning("measuring again: %s", changed("model", report.fingerprint.model, model))
        return None
    return _marked(report, replace(report.fingerprint, model=model), state_dir)


def report_for_setup(
    report: Report, setup: Setup, profile: Profile, settings: Settings
) -> Report | None:
    """None if the engine has changed, unless the user has edited the score.

    A part that the score does not know is added to it.
    """
    if (stored := report.fingerprint) is None:
        return report
    if change := changes(stored.engine, setup):
        if _is_edited(report, settings.state_dir):
            log.warning(
                "%s, but the number that was written into %s stays; `workergate bench` replaces it",
                *(change, settings.state_dir / SCORE_FILE),
            )
            return report
        log.warning("measuring again: %s", change)
        return None
    engine = {**stored.engine, **setup}
    current = replace(fingerprint(profile, settings), model=stored.model, engine=engine)
    return report if engine == stored.engine else _marked(report, current, settings.state_dir)


def _marked(report: Report, marks: Fingerprint, state_dir: Path) -> Report:
    with contextlib.suppress(OSError, SetupError, ValueError):
        # After a full disk, the file may still hold the score of an earlier engine.
        if (details := _read_details(state_dir)).measured_at == report.measured_at:
            _write_details(state_dir, replace(details, fingerprint=marks))
    return replace(report, fingerprint=marks)


def _is_edited(report: Report, state_dir: Path) -> bool:
    """Unlike `not is_as_measured`, this is false for a score that could not be saved."""
    with contextlib.suppress(SetupError, ValueError):
        details = _read_details(state_dir)
        return details.measured_at == report.measured_at and details.score != report.score
    return False


def is_as_measured(report: Report, state_dir: Path) -> bool:
    """False for a number that someone has written."""
    with contextlib.suppress(SetupError, ValueError):
        return report.fingerprint is not None and report.score == _read_details(state_dir).score
    return False


def score_in(folder: Path, state_dir: Path) -> float | None:
    """One that a hosted file has in its working directory, where Vast's worker looks for it."""
    with contextlib.suppress(SetupError, ValueError):
        if folder.resolve() != state_dir.resolve():
            return _read_score(folder / SCORE_FILE)
    return None


def _usable_report(profile: Profile, settings: Settings) -> Report:
    score = _read_score(settings.state_dir / SCORE_FILE)
    if not (settings.state_dir / DETAILS_FILE).exists():
        return Report(score=score)
    report = _read_details(settings.state_dir)
    if report.fingerprint and (change := difference(report.fingerprint, profile, settings)):
        raise ValueError(change)
    if report.costs and settings.workload_mode != "measured":  # its unit is another
        raise ValueError(changed("WORKLOAD_MODE", "measured", settings.workload_mode))
    return replace(report, score=score)  # a number written by hand wins


def _read_details(state_dir: Path) -> Report:
    details = state_dir / DETAILS_FILE
    try:
        report = msgspec.json.decode(read_user_text(details), type=Report)
    except msgspec.DecodeError as error:
        raise ValueError(f"{details} is damaged ({error})") from None
    if report.version != FORMAT_VERSION:
        raise ValueError(f"{details} has format {report.version}, not {FORMAT_VERSION}")
    return report


def _write_details(state_dir: Path, report: Report) -> None:
    replace_file(state_dir / DETAILS_FILE, msgspec.json.format(msgspec.json.encode(report)))


def _read_score(path: Path) -> float:
    words = read_user_text(path).split()
    try:
        score = float(words[0])
    except (IndexError, ValueError):
        score = math.nan
    if not 0 < score < math.inf:
        raise ValueError(f"{path} does not hold a number above 0")
    return score


def save_report(state_dir: Path, report: Report) -> None:
    """Raises OSError. The fingerprint goes first, because a score without one would be trusted."""
    _write_details(state_dir, report)
    try:
        replace_file(state_dir / SCORE_FILE, str(report.score).encode())
    except OSError:
        (state_dir / SCORE_FILE).unlink(missing_ok=True)  # it does not belong to these details
        raise
