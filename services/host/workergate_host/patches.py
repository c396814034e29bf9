"""This module patches the `vastai` package, so that a hosted file's `run` starts our server.

Users' files pin versions from `vastai-sdk` 0.5.2 on. That one lacks some attributes, such as
`lifecycle`, so the host reads those with a default.
"""

import asyncio
import contextlib
import importlib
import logging
import os
import traceback
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.web import AppRunner  # before the file can replace it

from workergate_host.callbacks import Callbacks
from workergate_host.manifest import Handlers, build_manifest
from workergate_host.supervisor_link import SupervisorLink
from workergate_host.unsupported import MemberSnapshot, internals_used

log = logging.getLogger("workergate")

sdk: Any = importlib.import_module("vastai.serverless.server.worker")
_BACKLOG = 4096  # The socket must not refuse connections while a callback blocks the loop.


class _NoMetrics:
    """This replaces the package's metrics, and records which of their members the file uses.

    Our reporter does the accounting, and the package's class would need Vast's variables.
    """

    def __init__(self) -> None:
        self.used: set[str] = set()

    def __getattr__(self, name: str) -> "_NoMetrics":
        if name not in ("_set_version", "_set_mtoken") and not name.startswith("__"):
            self.used.add(f"backend.metrics.{name}")
        return self

    def __call__(self, *_: object, **__: object) -> None: ...


class SdkPatches:
    def __init__(
        self,
        path: Path,
        source: bytes,
        supervisor: SupervisorLink,
        routes_socket: str,
        calls_socket: str,
    ) -> None:
        self.has_run = False
        self._path, self._source, self._supervisor = path, source, supervisor
        self._sockets = routes_socket, calls_socket
        self._environ = dict(os.environ)
        self._handlers = handlers = Handlers()
        self._callbacks = callbacks = Callbacks()
        make_handler = sdk.EndpointHandlerFactory._create_handler

        def from_config(factory: Any, config: Any) -> Any:
            handler = make_handler(factory, config)
            handlers.configs[id(handler)] = config
            return handler

        def create_handler(_: Any, handler: Any) -> Any:
            async def answer(request: web.Request) -> web.StreamResponse:
                return await callbacks.answer(request)

            handlers.by_function[answer] = handler
            return answer

        backend, metrics = sdk.backend.Backend, sdk.backend.Metrics
        sdk.EndpointHandlerFactory._create_handler = from_config
        backend.create_handler = create_handler
        backend.backend_errored = lambda _, message: supervisor.fail(f"{path.name} says: {message}")
        sdk.backend.Metrics = _NoMetrics
        # The package parses UNSECURED with this, but only the proxy acts on it.
        sdk.backend.strtobool = bool
        sdk.server.start_server_async = self._serve
        self._snapshot = MemberSnapshot(backend, metrics, sdk.backend, sdk.server, web)

    async def _serve(self, backend: Any, routes: Any, **listening: Any) -> None:
        self.has_run = True
        served = web.Application(client_max_size=0)
        served.add_routes(routes)
        patched = [*self._snapshot.patched(backend), *getattr(backend.metrics, "used", ())]
        patched += internals_used(self._source)
        manifest, handlers = build_manifest(
            self._path, self._source, backend, served, self._handlers, patched
        )
        manifest["variables"] = self._changed_variables(listening)
        async with contextlib.AsyncExitStack() as stack:
            if manifest["engine_url"]:
                backend.session = await stack.enter_async_context(_session(manifest["engine_url"]))
            calls = self._callbacks.application(backend, handlers)
            for application, socket in zip((served, calls), self._sockets, strict=True):
                await _listen(application, socket)
            self._supervisor.send(manifest=manifest, waiting_for=f"{self._path.name}'s lifecycle")
            try:
                if lifecycle := getattr(backend, "lifecycle", None):
                    await stack.enter_async_context(lifecycle)
            except Exception as error:
                # Report it here, or a thread that has called `run` would die unnoticed.
                traceback.print_exc()
                self._supervisor.fail(
                    f"{self._path.name}'s lifecycle raised {type(error).__name__}: {error}"
                )
            self._supervisor.send(waiting_for="", error="")
            await asyncio.Event().wait()

    def _changed_variables(self, listening: dict[str, Any]) -> dict[str, str]:
        """Return the variables that the package reads and that the file has changed."""
        names = (
            *("CONTAINER_ID", "REPORT_ADDR", "PUBLIC_IPADDR", "MASTER_TOKEN", "USE_SSL"),
            *("UNSECURED", "WORKER_PORT", "WORKER_HTTP_PORT", "VAST_TCP_PORT_"),
        )
        changed = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(names) and value != self._environ.get(name)
        }
        host = listening.get("host")
        return changed | ({"WORKER_HOST": host} if host and isinstance(host, str) else {})


def _session(url: str) -> aiohttp.ClientSession:
    """Return a session like the package's, with the engine's key and no limit on connections."""
    key = os.environ.get("ENGINE_API_KEY", "").strip()
    return aiohttp.ClientSession(
        url,
        timeout=aiohttp.ClientTimeout(),
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )


async def _listen(application: web.Application, socket: str) -> None:
    runner = AppRunner(application, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.UnixSite(runner, socket, backlog=_BACKLOG).start()
    os.chmod(socket, 0o600)  # noqa: PTH101
