"""This module describes a `vastai` Worker as a `workergate.profiles.manifest.Manifest`."""

import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import web

from workergate_host.callbacks import is_remote
from workergate_host.unsupported import UnsupportedError


@dataclass
class Handlers:
    """This records the `EndpointHandler` objects that the package creates."""

    # The key is the function that aiohttp's route calls.
    by_function: dict[object, Any] = field(default_factory=dict)
    # The key is the `id()` of the handler that was made from the config.
    configs: dict[int, Any] = field(default_factory=dict)


def build_manifest(
    path: Path,
    source: bytes,
    backend: Any,
    served: web.Application,
    handlers: Handlers,
    patched: list[str],
) -> tuple[dict[str, Any], list[Any]]:
    """Return the manifest, and each route's handler, or None for a route that the file appended."""
    routes = list(served.router.routes())
    in_order = [handlers.by_function.get(route.handler) for route in routes]
    described = [
        _route(route, handler, handlers.configs.get(id(handler)))
        for route, handler in zip(routes, in_order, strict=True)
    ]
    benchmarked = backend.benchmark_handler
    if not any(handler is benchmarked for handler in in_order):
        raise UnsupportedError(
            f"it has removed or wrapped the handler of {benchmarked.endpoint} in worker.routes; "
            "use a request_parser or a response_generator instead"
        )
    route = next(
        r for r, handler in zip(described, in_order, strict=True) if handler is benchmarked
    )
    health = backend.healthcheck_url or None
    needs_engine = (health and "://" not in health) or not all(
        is_remote(handler) for handler in in_order if handler
    )
    log_file = None if getattr(backend, "lifecycle", None) else backend.model_log_file

    def markers(action: str) -> list[str]:
        return [text for kind, text in backend.log_actions if kind.name == action]

    warnings = [
        f"{path.name} uses or changes {name}, which may do nothing here" for name in patched
    ]
    warnings += [
        f"{path.name} has removed or wrapped the handler of {handler.endpoint}, so it is not served"
        for function, handler in handlers.by_function.items()
        if all(route.handler is not function for route in routes)
    ]
    manifest = {
        "name": path.name,
        "checksum": zlib.crc32(source),
        "folder": str(Path.cwd()),
        "engine_url": _engine_url(backend.model_server_url) if needs_engine else None,
        "health": health and (health if "://" in health else f"/{health.lstrip('/')}"),
        "model_log": str(Path(log_file).absolute()) if log_file else None,
        "on_load": markers("ModelLoaded"),
        "on_error": markers("ModelError"),
        "on_info": markers("Info"),
        "max_sessions": max(int(getattr(backend, "max_sessions", 0) or 0), 0),
        "routes": described,
        "benchmark": {
            "route": route["path"],
            "concurrency": max(int(benchmarked.concurrency), 1),
            "runs": max(int(benchmarked.benchmark_runs), 1),
            "warm_up": bool(getattr(benchmarked, "do_warmup_benchmark", True)),
        },
        "warnings": warnings,
    }
    return manifest, in_order


def _engine_url(url: str) -> str:
    if not re.fullmatch(r"https?://(\[.+\]|[^:/]+):\d+/?", url, re.I):
        raise UnsupportedError(
            f"its engine's address is {url!r}; give model_server_url as http://HOST, "
            "and model_server_port"
        )
    return url


def _route(route: Any, handler: Any, config: Any) -> dict[str, Any]:
    info = route.resource.get_info()
    pattern = info["pattern"].pattern if "pattern" in info else ""
    if "prefix" in info:  # The route serves static files.
        pattern = f"{info['prefix']}/.*"
    found = {"method": route.method, "path": route.resource.canonical, "pattern": pattern}
    if handler is None:
        return found | {"kind": "open"}
    if (
        pattern
        or not config
        or config.response_generator
        or config.payload_class
        or is_remote(handler)
    ):
        kind = "relayed"
    else:
        kind = "parsed" if config.request_parser or config.workload_calculator else "plain"
    limit = handler.max_queue_time
    return found | {
        "kind": kind,
        "parallel": bool(handler.allow_parallel_requests),
        "max_queue_time": float(limit) if limit is not None and limit < float("inf") else None,
    }
