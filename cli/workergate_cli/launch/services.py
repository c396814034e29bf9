"""This module runs one service: as a command of its own, or in a fork of `workergate up`."""

import gc
import importlib
import os
import sys
from collections.abc import Iterable, Mapping

import click
import uvloop

from workergate.errors import SetupError
from workergate.runtime.forked import flush_files_at_exit, show_as
from workergate.runtime.logs import printable
from workergate.settings import read_router_settings, read_settings
from workergate_cli.launch.starting import starting

# redis would import OpenTelemetry for metrics that we never switch on. aiohttp would take aiodns,
# which comes with `vastai`, in place of the system's resolver, which it uses in our images.
_UNUSED_EXTRAS = ("opentelemetry", "aiodns")


def run_service(name: str) -> None:
    """Call `workergate_<name>.main.serve` on uvloop."""
    # By default uvloop runs two DNS look-ups at once. Look-ups for a Redis that is gone can
    # hang for many seconds, and each new connection to the engine would wait behind them.
    os.environ.setdefault("UV_THREADPOOL_SIZE", "64")
    # A service writes only into STATE_DIR, which other users may be able to read.
    os.umask(0o077)
    with starting(name, read_router_settings if name == "router" else read_settings) as settings:
        import_services([name])
        uvloop.run(importlib.import_module(_module_of(name)).serve(settings))


def become_service(name: str, environ: Mapping[str, str]) -> None:
    """Turn a fork into `workergate NAME`. The settings are in `environ`, and no file adds any."""
    show_as("workergate", name)
    flush_files_at_exit()  # A hook may keep a log of its own.
    os.environ.update(environ)
    try:
        run_service(name)
    except (SetupError, click.ClickException) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(1)


def import_services(names: Iterable[str]) -> None:
    """Import the services' code, which must start nothing and keep no time or random value."""
    gc.disable()  # Imports make little garbage, and looking for it takes a tenth of their time.
    try:
        import_libraries()
        for name in names:
            importlib.import_module(_module_of(name))
        gc.freeze()
    finally:
        gc.enable()


def import_libraries() -> None:
    """Import aiohttp and redis as if the packages of `_UNUSED_EXTRAS` were not installed."""
    hidden = [name for name in _UNUSED_EXTRAS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None fails an import.
    try:
        importlib.import_module("aiohttp")
        importlib.import_module("redis")
    finally:
        for name in hidden:
            del sys.modules[name]


def _module_of(name: str) -> str:
    return f"workergate_{name}.main"
