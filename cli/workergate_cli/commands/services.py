"""These commands each run one service."""

import click

from workergate_cli.launch.services import run_service


def _command(name: str, summary: str) -> click.Command:
    @click.command(name, help=summary, epilog=f"Example: BACKEND=vllm workergate {name}")
    def command() -> None:
        run_service(name)

    return command


proxy = _command("proxy", "Run the proxy alone: tickets, admission and forwarding.")
reporter = _command("reporter", "Run the reporter alone: accounting and the status pages.")
bencher = _command("bencher", "Run the bencher alone: the engine's state and its benchmark.")
router = _command("router", "Run the router alone: a control plane for this host.")
