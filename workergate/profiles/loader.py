"""This module finds a profile, resolves its `extends`, and merges the settings into it."""

import functools
import os
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.file import Section, read_profile_file
from workergate.profiles.hosted import profile_of
from workergate.profiles.launch import own_launch
from workergate.profiles.manifest import read_file_state
from workergate.profiles.sample_files import with_paths_from
from workergate.profiles.schema import Health, LogMarkers, Profile, Route
from workergate.runtime.paths import CONFIG_DIR
from workergate.settings import READERS, Settings
from workergate.vast.extensions import PROTOCOL_PATHS

ENGINES_DIR = CONFIG_DIR / "engines"
ENGINE_EXIT_MARKER = "workergate: the engine exited"  # images/run-engine.sh writes this to the log.

# Under Compose, a profile that launches its own engine needs one of these values of BACKEND.
OWN_BACKENDS = ("custom", "custom-gpu")

_OWN_ENGINE_URL = "http://127.0.0.1:18000"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in ENGINES_DIR.glob("[!_]*.yaml"))


def load_profile(settings: Settings) -> Profile:
    """Return the profile with the settings applied, and with only the routes that are served."""
    if settings.hosts_a_file:
        return _hosted(settings)
    path = settings.engine_profile or _built_in(settings.backend)
    if path is None:
        found = repr(settings.backend) if settings.backend else "not set"
        raise SetupError(
            f"BACKEND is {found}; use one of {', '.join(built_in_names())}, "
            "or set ENGINE_PROFILE to a profile of your own"
        )
    read = read_profile if settings.engine_profile else _read_once
    profile = _with_settings(read(path), settings)
    _check_complete(profile, settings, path)
    return profile


def read_built_in(name: str) -> Profile:
    """Return a built-in profile by its name or alias, without applying the settings."""
    if (path := _built_in(name.strip())) is None:
        raise SetupError(f"there is no engine {name!r}; use one of {', '.join(built_in_names())}")
    return read_profile(path)


def read_profile(path: Path) -> Profile:
    """Return the profile at `path` with all its routes, without applying the settings."""
    section = _extended(path, ())
    _locate_sample_files(section)
    profile: Profile = replace(section.build(), name=path.stem)
    if (place := section.places.get("launch")) and Path(place.file).parent != ENGINES_DIR:
        profile = replace(
            profile,
            launch=own_launch(profile.launch, place),
            engine_url=profile.engine_url or _OWN_ENGINE_URL,
        )
    for route in profile.routes:
        if route.startswith(PROTOCOL_PATHS) or set(route) & set("?#{}"):
            raise SetupError(
                f"{section.values['routes'].places[route]}: {route} cannot be a route; use a plain "
                f"path outside {' and '.join(PROTOCOL_PATHS)}, and put the engine's in engine_path"
            )
    if (route_name := profile.benchmark_route) is not None:
        found = _find_route(profile, route_name, f"{section.places['benchmark_route']}: the route")
        return replace(profile, benchmark_route=found)
    return profile


# A built-in profile does not change, so the forks of `workergate up` use the one that it has read.
_read_once = functools.cache(read_profile)


def _locate_sample_files(profile: Section) -> None:
    """Let each path in a benchmark payload start from the profile that holds that payload."""
    for route in profile.values["routes"].values.values() if "routes" in profile.values else ():
        benchmark = route.values.get("benchmark")
        if benchmark and isinstance(payload := benchmark.values.get("payload"), dict):
            folder = Path(benchmark.places["payload"].file).parent.absolute()
            files = route.values.get("files", ())
            benchmark.values["payload"] = with_paths_from(folder, payload, files)


def _hosted(settings: Settings) -> Profile:
    """Return a hosted file's profile. Settings apply only where the file has no equivalent."""
    profile = profile_of(read_file_state(settings.state_dir).manifest)
    return replace(
        profile,
        log=_with_exit_marker(profile.log),
        loading_seconds=settings.loading_seconds or profile.loading_seconds,
        stall_seconds=settings.stall_seconds,
        on_close_routes=settings.on_close_routes or (),
    )


def _built_in(name: str) -> Path | None:
    def as_typed(name: str) -> str:
        return name.lower().replace("_", "-")

    wanted = as_typed(name)
    paths = {as_typed(known): ENGINES_DIR / f"{known}.yaml" for known in built_in_names()}
    if wanted in paths:
        return paths[wanted]
    for path in paths.values():
        if wanted in map(as_typed, read_profile_file(path).values.get("aliases", ())):
            return path
    return None


def _extended(path: Path, children: tuple[Path, ...]) -> Section:
    section = read_profile_file(path)
    name = section.values.pop("extends", None)
    if name is None:
        return section
    place = section.places["extends"]
    if name.lower().endswith((".yaml", ".yml")):
        parent: Path | None = path.parent / name.replace("\\", "/")
    else:
        parent = _built_in(name)
    if parent is None or not os.path.isfile(parent):  # noqa: PTH113 (never raises)
        raise SetupError(
            f"{place}: extends is {name!r}; use one of {', '.join(built_in_names())}, "
            "or the path of a .yaml file, relative to this one"
        )
    chain = (*children, path.resolve())
    if parent.resolve() in chain:
        loop = " -> ".join(file.name for file in (*chain, parent))
        raise SetupError(f"{place}: extends goes round in a loop ({loop}); remove one link")
    inherited = _extended(parent, chain)
    if parent.parent == ENGINES_DIR != path.parent:
        _prefer_own_workloads(inherited, section)
    inherited.values.pop("aliases", None)
    return inherited.extended_by(section)


def _prefer_own_workloads(built_in: Section, own: Section) -> None:
    """Remove the built-in metering keys that would override a user's own workload or parser."""
    if "routes" in built_in.values and "routes" in own.values:
        routes = built_in.values["routes"].values
        for path, route in own.values["routes"].values.items():
            if path in routes and isinstance(route.values.get("workload"), str | float):
                routes[path].values |= {"tokens": None, "likeness": None}
            elif path in routes and "parse" in route.values:
                # The built-in `likeness` hook needs what the built-in parser returns.
                routes[path].values["likeness"] = None


def _find_route(profile: Profile, name: str, subject: str) -> str:
    loosely = {route.lower().rstrip("/"): route for route in profile.routes}
    found = name if name in profile.routes else loosely.get(name.lower().rstrip("/"))
    if found is None:
        choices = f"use one of {', '.join(profile.routes)}" if profile.routes else "it has none"
        raise SetupError(f"{subject} {name!r} is not in the profile {profile.name}; {choices}")
    return found


def _with_settings(profile: Profile, settings: Settings) -> Profile:
    routes, benchmark_route = _served_routes(profile, settings)
    stall_limits = [profile.stall_seconds, *(route.stall_seconds for route in routes.values())]
    health = _health(profile, settings)
    model_log = settings.model_log or (profile.launch.folder and settings.state_dir / "engine.log")
    overrides = {
        "engine_url": _engine_url(profile, settings) if routes else None,
        "model_log": str(model_log) if model_log else None,
        "max_concurrency": settings.max_concurrency,
        "max_queue_time": settings.max_queue_time,
        "max_sessions": settings.max_sessions,
        "on_close_routes": settings.on_close_routes,
        "loading_seconds": settings.loading_seconds,
        "stall_seconds": settings.stall_seconds or max(filter(None, stall_limits), default=None),
        "release_port": profile.release_port and settings.null_control_port,
    }
    return replace(
        profile,
        routes=routes,
        benchmark_route=benchmark_route,
        health=health,
        log=_with_exit_marker(_markers(profile.log, settings)),
        **{key: value for key, value in overrides.items() if value is not None},
    )


def _engine_url(profile: Profile, settings: Settings) -> str | None:
    """Return the engine's URL, without a final /v1 if the routes begin with that.

    People often give the base URL of OpenAI's clients, which ends in /v1.
    """
    url = settings.model_server_url or profile.engine_url
    paths = (route.engine_path or name for name, route in profile.routes.items())
    if url and url.lower().endswith("/v1") and any(path.startswith("/v1/") for path in paths):
        return url[: -len("/v1")]
    return url


def _served_routes(profile: Profile, settings: Settings) -> tuple[dict[str, Route], str | None]:
    """Return the routes that are served, and the name of the one to benchmark."""
    asked = settings.benchmark_route
    asked = asked and _find_route(profile, asked, "BENCHMARK_ROUTE")
    preferred = asked or profile.benchmark_route
    if settings.openai_routes:
        served = [_find_route(profile, n, "OPENAI_ROUTES:") for n in settings.openai_routes]
    else:
        served = [n for n, route in profile.routes.items() if not route.optional or n == preferred]
    measurable = [name for name in served if profile.routes[name].benchmark]
    if asked and asked not in measurable:
        fault = "has no benchmark" if asked in served else "OPENAI_ROUTES leaves out"
        choices = f"use one of {', '.join(measurable)}" if measurable else "unset it"
        raise SetupError(f"BENCHMARK_ROUTE is {asked!r}, which {fault}; {choices}")
    routes = {name: profile.routes[name] for name in served}
    if profile.needs_model:
        routes = {name: replace(route, needs_model=True) for name, route in routes.items()}
    return routes, preferred if preferred in measurable else next(iter(measurable), None)


def _health(profile: Profile, settings: Settings) -> Health:
    if not profile.routes:
        return replace(profile.health, route=settings.backend_health_url or profile.health.route)
    route = settings.model_health_endpoint or profile.health.route
    waits = profile.health.needs_ready_line or not route or bool(settings.model_load_log_msg)
    return replace(profile.health, route=route, needs_ready_line=waits)


def _markers(log: LogMarkers, settings: Settings) -> LogMarkers:
    errors = settings.model_error_log_msgs
    return LogMarkers(
        ready=settings.model_load_log_msg or log.ready,
        error=errors or log.error,
        # The user's list replaces both `error` and `fatal`. A fatal marker in it stays fatal.
        fatal=tuple(marker for marker in log.fatal if errors is None or marker in errors),
        certain=log.certain,
        info=settings.model_info_log_msgs or log.info,
    )


def _with_exit_marker(log: LogMarkers) -> LogMarkers:
    return replace(log, fatal=(*log.fatal, ENGINE_EXIT_MARKER))


def _check_complete(profile: Profile, settings: Settings, path: Path) -> None:
    for name in profile.requires:
        is_setting = name in READERS and hasattr(settings, name.lower())
        value = getattr(settings, name.lower()) if is_setting else os.environ.get(name)
        if value is None or not str(value).strip():
            raise SetupError(f"{name} is not set, and the profile {profile.name} needs it; set it")
    in_compose = urlsplit(profile.engine_url or "").hostname == "engine"
    if in_compose and profile.launch.folder and settings.backend not in OWN_BACKENDS:
        raise SetupError(
            f"{path} launches its own engine, but Compose has started BACKEND's; "
            f"set BACKEND={OWN_BACKENDS[profile.launch.gpu]}"
        )
    if problem := _what_is_missing(profile):
        raise SetupError(f"{path}: {problem}")


def _what_is_missing(profile: Profile) -> str | None:
    health = profile.health
    if not profile.routes and profile.score is None:
        return "it serves no route; add routes, or start from a built-in one with `extends: vllm`"
    if profile.engine_url is None and (profile.routes or (health.route or "").startswith("/")):
        return "the engine has no address; add engine_url, or set MODEL_SERVER_URL"
    if profile.benchmark_route is None and profile.score is None:
        return "no served route has a benchmark; give one a benchmark.payload, or add a fixed score"
    if health.needs_ready_line and not health.ready_check:
        if not profile.log.ready:
            return "nothing tells when the engine has loaded; add health.route or log.ready"
        if not profile.model_log:
            return "the engine's log tells when it has loaded; set MODEL_LOG to that file"
    return None
