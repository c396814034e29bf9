"""This module stores the score.

`.has_benchmark` holds a bare number, as Vast's worker writes it, and a user may edit it.
`.has_benchmark.json` holds the benchmark's whole report.
"""

import contextlib
import logging
import math
from pathlib import Path

import msgspec
from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.schema import Profile
from workergate.runtime.files import draft_of, read_user_text, replace_file
from workergate.settings import Settings
from workergate_bencher.engine.setup import Setup, changes
from workergate_bencher.measure.fingerprint import changed, difference, fingerprint
from workergate_bencher.measure.report import FORMAT_VERSION, Fingerprint, Report

log = logging.getLogger(__name__)

SCORE_FILE = ".has_benchmark"
DETAILS_FILE = ".has_benchmark.json"


def load_report(profile: Profile, settings: Settings) -> Report | None:
    """Return the stored report, or None if the engine has to be measured."""
    if not (settings.state_dir / SCORE_FILE).exists():
        return None
    try:
        return _usable_report(profile, settings)
    except (SetupError, ValueError) as cause:
        log.warning("measuring again: %s", cause)
        return None


def report_for_model(report: Report, model: str, state_dir: Path) -> Report | None:
    """Return the report, or None if it is for another model.

    A report that names no model is assigned to this one.
    """
    if report.fingerprint is None or report.fingerprint.model == model:
        return report
    if report.fingerprint.model:
        log.warning("measuring again: %s", changed("model", report.fingerprint.model, model))
        return None
    return _with_fingerprint(report, replace(report.fingerprint, model=model), state_dir)


def report_for_setup(
    report: Report, setup: Setup, profile: Profile, settings: Settings
) -> Report | None:
    """Return the report, or None if the engine has changed and the user has not edited the score.

    Parts of the setup that the report's fingerprint lacks are added to it.
    """
    if (stored := report.fingerprint) is None:
        return report
    if change := changes(stored.engine, setup):
        if is_edited(report, settings.state_dir):
            log.warning(
                "%s, but the number that was written into %s stays; `workergate bench` replaces it",
                *(change, settings.state_dir / SCORE_FILE),
            )
            return report
        log.warning("measuring again: %s", change)
        return None
    engine = {**stored.engine, **setup}
    if engine == stored.engine:
        return report
    current = replace(fingerprint(profile, settings), model=stored.model, engine=engine)
    return _with_fingerprint(report, current, settings.state_dir)


def _with_fingerprint(report: Report, updated: Fingerprint, state_dir: Path) -> Report:
    with contextlib.suppress(OSError, SetupError, ValueError):
        # After a full disk, the file may still hold the score of an earlier engine.
        if (details := _read_details(state_dir)).measured_at == report.measured_at:
            replace_file(state_dir / DETAILS_FILE, _encoded(replace(details, fingerprint=updated)))
    return replace(report, fingerprint=updated)


def is_edited(report: Report, state_dir: Path) -> bool:
    """Return whether the user has replaced this report's score with another number.

    A score that could not be saved is not edited, although `is_as_measured` is false for it.
    """
    with contextlib.suppress(SetupError, ValueError):
        details = _read_details(state_dir)
        return details.measured_at == report.measured_at and (
            details.score != report.score or details.score != _read_score(state_dir / SCORE_FILE)
        )
    return False


def is_as_measured(report: Report, state_dir: Path) -> bool:
    """Return whether the score comes from a benchmark, and equals the one in the saved details."""
    with contextlib.suppress(SetupError, ValueError):
        return report.fingerprint is not None and report.score == _read_details(state_dir).score
    return False


def score_in(folder: Path, state_dir: Path) -> float | None:
    """Return the score in a hosted file's working directory, where Vast's worker looks for it."""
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
    if report.costs and settings.workload_mode != "measured":  # That score is in another unit.
        raise ValueError(changed("WORKLOAD_MODE", "measured", settings.workload_mode))
    if report.is_first and score == report.score and not settings.serves_on_first_score:
        raise ValueError(
            "the stored score is a first one, and the settings ask for a full benchmark"
        )
    # A number that the user has written overrides the measured one.
    return replace(report, score=score)


def _read_details(state_dir: Path) -> Report:
    details = state_dir / DETAILS_FILE
    try:
        report = msgspec.json.decode(read_user_text(details), type=Report)
    except msgspec.DecodeError as error:
        raise ValueError(f"{details} is damaged ({error})") from None
    if report.version != FORMAT_VERSION:
        raise ValueError(f"{details} has format {report.version}, not {FORMAT_VERSION}")
    return report


def _encoded(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report))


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
    """Store the report and its score, or raise OSError. A full disk leaves the old ones."""
    details, score = state_dir / DETAILS_FILE, state_dir / SCORE_FILE
    with (
        draft_of(details, _encoded(report), 0o600, durable=True) as new_details,
        draft_of(score, str(report.score).encode(), 0o600, durable=True) as new_score,
    ):
        # Beside another report, the old score would pass for one that the user has written.
        score.unlink(missing_ok=True)
        new_details.replace(details)
        new_score.replace(score)
