"""These commands each run one service: they call `workergate_<name>.main.serve` on uvloop."""

import importlib
import os

import click
import uvloop

from workergate.settings import read_router_settings, read_settings
from workergate_cli.launch.starting import starting


def _command(name: str, summary: str) -> click.Command:
    @click.command(name, help=summary, epilog=f"Example: BACKEND=vllm workergate {name}")
    def command() -> None:
        # By default uvloop runs two DNS look-ups at once. Look-ups for a Redis that is gone can
        # hang for many seconds, and each new connection to the engine would wait behind them.
        os.environ.setdefault("UV_THREADPOOL_SIZE", "64")
        # A service writes only into STATE_DIR, which other users may be able to read.
        os.umask(0o077)
        with starting(
            name, read_router_settings if name == "router" else read_settings
        ) as settings:
            uvloop.run(importlib.import_module(f"workergate_{name}.main").serve(settings))

    return command


proxy = _command("proxy", "Run the proxy alone: tickets, admission and forwarding.")
reporter = _command("reporter", "Run the reporter alone: accounting and the status pages.")
bencher = _command("bencher", "Run the bencher alone: the engine's state and its benchmark.")
router = _command("router", "Run the router alone: a control plane for this host.")
