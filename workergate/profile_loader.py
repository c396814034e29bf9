"""Finding, reading and extending profiles, and merging the settings into them."""

from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.files import read_user_text
from workergate.paths import CONFIG_DIR
from workergate.profile import Profile
from workergate.settings import Settings

ENGINES_DIR = CONFIG_DIR / "engines"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in ENGINES_DIR.glob("[!_]*.yaml"))


def load_profile(settings: Settings) -> Profile:
    """The profile as this worker runs it: `routes` holds only the routes that are served."""
    path = settings.engine_profile or _built_in(settings.backend)
    try:
        profile = msgspec.convert(_read(path) | {"name": path.stem}, Profile, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from None
    return _with_settings(profile, settings)


def _built_in(name: str) -> Path:
    if name not in built_in_names():
        raise SetupError(f"BACKEND is {name!r}; use one of {', '.join(built_in_names())}")
    return ENGINES_DIR / f"{name}.yaml"


def _read(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = yaml.safe_load(read_user_text(path))
    parent = document.pop("extends", None)
    return _merge(_read(ENGINES_DIR / f"{parent}.yaml"), document) if parent else document


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change


def _with_settings(profile: Profile, settings: Settings) -> Profile:
    overrides = {
        "engine_url": settings.model_server_url,
        "model_log": settings.model_log and str(settings.model_log),
        "max_concurrency": settings.max_concurrency,
        "max_queue_time": settings.max_queue_time,
        "max_sessions": settings.max_sessions,
        "loading_seconds": settings.loading_seconds,
        "stall_seconds": settings.stall_seconds,
    }
    return replace(profile, **{key: value for key, value in overrides.items() if value is not None})
