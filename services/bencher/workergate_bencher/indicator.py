"""The stored score: `.has_benchmark`, a bare number as Vast's worker writes it, and our details."""

import contextlib
import logging
import math
import re
import zlib
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from workergate.errors import SetupError
from workergate.files import read_user_text, replace_file
from workergate.profile import Profile
from workergate.settings import Settings
from workergate_bencher.report import FORMAT_VERSION, Fingerprint, Report

log = logging.getLogger(__name__)

SCORE_FILE = ".has_benchmark"
DETAILS_FILE = ".has_benchmark.json"


def fingerprint(profile: Profile, settings: Settings) -> Fingerprint:
    return Fingerprint(
        model=settings.model_name or settings.comfy_model or "",
        profile=f"{profile.name}:{_benchmark_digest(profile, settings):08x}",
        gpus=_gpus(),
        mode=settings.benchmark_mode,
        max_concurrency=profile.max_concurrency,
        slo_ttft_s=settings.slo_ttft_seconds,
    )


def _benchmark_digest(profile: Profile, settings: Settings) -> int:
    """Of what shapes the benchmark's requests and weighs them."""
    route = profile.routes.get(profile.benchmark_route or "")
    shape = (
        profile.benchmark_route,
        route and (route.workload, route.benchmark),
        settings.benchmark_embed_chars,
        settings.benchmark_test_width,
        settings.benchmark_test_height,
        settings.benchmark_test_steps,
    )
    workflow = b""
    if settings.benchmark_json_path:
        with contextlib.suppress(OSError):  # the benchmark will say what is wrong with it
            workflow = settings.benchmark_json_path.read_bytes()
    return zlib.crc32(repr(shape).encode() + workflow)


def _gpus() -> tuple[str, ...]:
    """From the driver, which a container can read without being given the GPU."""
    try:
        pages = [
            path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information")
        ]
    except OSError:
        return ()
    return tuple(sorted(re.findall(r"^Model:\s*(.+)", "".join(pages), re.MULTILINE)))


def load_report(state_dir: Path, current: Fingerprint) -> Report | None:
    """None if the engine has to be measured."""
    if not (state_dir / SCORE_FILE).exists():
        return None
    try:
        return _usable_report(state_dir, current)
    except (SetupError, ValueError) as cause:
        log.warning("measuring again: %s", cause)
        return None


def _usable_report(state_dir: Path, current: Fingerprint) -> Report:
    score = _read_score(state_dir / SCORE_FILE)
    details = state_dir / DETAILS_FILE
    if not details.exists():
        return Report(score=score)
    try:
        report = msgspec.json.decode(read_user_text(details), type=Report)
    except msgspec.DecodeError as error:
        raise ValueError(f"{details} is damaged ({error})") from None
    if report.version != FORMAT_VERSION:
        raise ValueError(f"{details} has format {report.version}, not {FORMAT_VERSION}")
    for name, before in asdict(report.fingerprint or current).items():
        if before != (now := getattr(current, name)):
            raise ValueError(f"{name} was {before!r} when the score was taken, and is {now!r}")
    return replace(report, score=score)  # a number written by hand wins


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
    replace_file(state_dir / DETAILS_FILE, msgspec.json.format(msgspec.json.encode(report)))
    try:
        replace_file(state_dir / SCORE_FILE, str(report.score).encode())
    except OSError:
        (state_dir / SCORE_FILE).unlink(missing_ok=True)  # it does not belong to these details
        raise
