"""What a score depends on, and whether a stored one still holds."""

import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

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
    """What has changed since the score was taken, or nothing."""
    current = replace(fingerprint(profile, settings), engine=stored.engine)  # once it has loaded
    if profile.models_route and not settings.model_name:  # compared when the engine names it
        current = replace(current, model=stored.model)
    if stored.profile in _earlier_digests(profile, settings):
        current = replace(current, profile=stored.profile)
        if _is_tgi(profile) and not (stored.max_concurrency or settings.max_concurrency):
            current = replace(current, max_concurrency=None)  # its profile had no limit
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
    """What shapes the benchmark's requests and weighs them. Each part is named here, so that a new
    key of the profile outdates no score."""
    route = profile.routes.get(profile.benchmark_route or "", Route())
    spec, formula = route.benchmark, route.workload
    parts = [
        profile.benchmark_route,
        [formula.first_of, formula.default] if isinstance(formula, FirstOf) else formula,
        spec and [spec.payload, spec.delivered or route.delivered, spec.concurrency, spec.runs],
        _sizes(settings),
        *more,
    ]
    return json.dumps(parts, sort_keys=True)


def _digest(profile: Profile, settings: Settings, shape: str) -> str:
    workflow = b""
    if settings.benchmark_json_path:
        with contextlib.suppress(OSError):  # the benchmark will say what is wrong with it
            workflow = settings.benchmark_json_path.read_bytes()
    return f"{profile.name}:{zlib.crc32(shape.encode() + workflow):08x}"


def _is_tgi(profile: Profile) -> bool:
    spec = profile.routes.get(profile.benchmark_route or "", Route()).benchmark
    return bool(spec and spec.payload == "workergate.engines.tgi:generate_sample")


def _earlier_digests(profile: Profile, settings: Settings) -> Iterator[str]:
    yield from _first_release_digests(profile, settings)
    if profile.manifest:  # the file's text was part of it, before the engine's setup held the code
        yield _digest(profile, settings, _shape(profile, settings, profile.manifest.checksum))


def _first_release_digests(profile: Profile, settings: Settings) -> Iterator[str]:
    """That release hashed this text. Some of its built-in profiles have been corrected since."""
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
    if formula.first_of == ("max_tokens",):  # completions on vLLM and SGLang, and chat on Ollama
        yield "FirstOf(first_of=('max_tokens',), default=500.0)"
        yield "FirstOf(first_of=('max_completion_tokens', 'max_tokens'), default=500.0)"


def _gpus() -> tuple[str, ...]:
    """From the driver, which a container can read without being given the GPU."""
    try:
        pages = [
            path.read_text() for path in Path("/proc/driver/nvidia/gpus").glob("*/information")
        ]
    except OSError:
        return ()
    return tuple(sorted(re.findall(r"^Model:\s*(.+)", "".join(pages), re.MULTILINE)))
