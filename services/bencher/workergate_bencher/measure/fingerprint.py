"""A fingerprint lists what a score depends on, and shows whether a stored score still holds."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from workergate.errors import PayloadError
from workergate.profiles.sample_files import with_contents
from workergate.profiles.schema import FirstOf, Profile, Route
from workergate.settings import Settings
from workergate_bencher.measure.report import Fingerprint


def fingerprint(profile: Profile, settings: Settings) -> Fingerprint:
    return Fingerprint(
        model=settings.model_name or settings.comfy_model or "",
        profile=_digest(profile, settings, _shape(profile, settings)),
        gpus=_gpus(),
        mode=settings.benchmark_mode,
        max_concurrency=profile.benchmark_concurrency,
        slo_ttft_s=settings.slo_ttft_seconds,
    )


def difference(stored: Fingerprint, profile: Profile, settings: Settings) -> str:
    """Describe what has changed since the score was taken, or return an empty string."""
    # The engine's setup is compared later, once the engine has loaded.
    current = replace(fingerprint(profile, settings), engine=stored.engine)
    # The model is compared later, when the engine lists it.
    if profile.models_route and not settings.model_name:
        current = replace(current, model=stored.model)
    if stored.profile in _earlier_digests(profile, settings):
        current = replace(current, profile=stored.profile)
        if _is_tgi(profile) and not (stored.max_concurrency or settings.max_concurrency):
            # The earlier TGI profile had no limit.
            current = replace(current, max_concurrency=None)
    for name, before in asdict(stored).items():
        if before != (now := getattr(current, name)):
            return changed(name, before, now)
    return ""


def changed(name: str, before: object, now: object) -> str:
    return f"{name} was {before!r} when the score was taken, and is {now!r}"


def _sizes(settings: Settings) -> list[int]:
    picture = settings.benchmark_test_width, settings.benchmark_test_height
    return [settings.benchmark_embed_chars, *picture, settings.benchmark_test_steps]


def _shape(profile: Profile, settings: Settings, *more: object) -> str:
    """Return, as text, everything that shapes the benchmark's requests or sets their workload.

    Each part is listed here by name, so that a new key in the profile outdates no score.
    """
    route = profile.routes.get(profile.benchmark_route or "", Route())
    spec, formula = route.benchmark, route.workload
    payload = spec.payload if spec else None
    if isinstance(payload, dict):
        with contextlib.suppress(PayloadError):  # The benchmark reports an unreadable file.
            payload = with_contents(payload, route.files)
    parts = [
        profile.benchmark_route,
        [formula.first_of, formula.default] if isinstance(formula, FirstOf) else formula,
        spec and [payload, spec.delivered or route.delivered, spec.concurrency, spec.runs],
        _sizes(settings),
        *more,
    ]
    return json.dumps(parts, sort_keys=True)


def _digest(profile: Profile, settings: Settings, shape: str) -> str:
    workflow = b""
    if settings.benchmark_json_path:
        with contextlib.suppress(OSError):  # The benchmark reports an unreadable file.
            workflow = settings.benchmark_json_path.read_bytes()
    return f"{profile.name}:{zlib.crc32(shape.encode() + workflow):08x}"


def _is_tgi(profile: Profile) -> bool:
    spec = profile.routes.get(profile.benchmark_route or "", Route()).benchmark
    return bool(spec and spec.payload == "workergate.engines.tgi:generate_sample")


def _earlier_digests(profile: Profile, settings: Settings) -> Iterator[str]:
    yield from _first_release_digests(profile, settings)
    # Scores stored before the setup covered the code have the file's checksum in this digest.
    if profile.manifest:
        yield _digest(profile, settings, _shape(profile, settings, profile.manifest.checksum))


def _first_release_digests(profile: Profile, settings: Settings) -> Iterator[str]:
    """Yield the digests that the first release may have stored for this profile.

    There are several, because some of its built-in profiles differ from today's.
    """
    paths = [profile.benchmark_route or ""]
    if _is_tgi(profile) and not settings.benchmark_route:
        paths.append("/generate")
    for path in paths:
        if (route := profile.routes.get(path)) and (spec := route.benchmark):
            benchmark = (
                f"Benchmark(payload={spec.payload!r}, delivered={spec.delivered!r}, "
                f"concurrency={spec.concurrency}, runs={spec.runs})"
            )
            sizes = ", ".join(map(str, _sizes(settings)))
            for formula in _first_release_formulas(route.workload):
                yield _digest(profile, settings, f"({path!r}, ({formula}, {benchmark}), {sizes})")


def _first_release_formulas(formula: Any) -> Iterator[str]:
    if not isinstance(formula, FirstOf):
        yield repr(formula)
        return
    yield f"FirstOf(first_of={formula.first_of!r}, default={formula.default!r})"
    # This covers completions on vLLM and SGLang, and chat on Ollama.
    if formula.first_of == ("max_tokens",):
        yield "FirstOf(first_of=('max_tokens',), default=500.0)"
        yield "FirstOf(first_of=('max_completion_tokens', 'max_tokens'), default=500.0)"


def _gpus() -> tuple[str, ...]:
    """Return the GPUs' names from the driver, which a container can read without having a GPU."""
    try:
        pages = [
            path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information")
        ]
    except OSError:
        return ()
    return tuple(sorted(re.findall(r"^Model:\s*(.+)", "".join(pages), re.MULTILINE)))
