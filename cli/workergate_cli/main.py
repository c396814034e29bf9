"""This is the command group. It imports a command only when that runs, to keep services small."""

import importlib
from pathlib import Path
from typing import Any

import click

from workergate import __version__
from workergate.errors import SetupError
from workergate.runtime.logs import printable
from workergate.settings.env_file import load_env_files

# This maps each command to the module in `commands` that defines it.
_MODULES = {
    "up": "up",
    "ask": "ask",
    "job": "job",
    "batch": "batch",
    "status": "status",
    "doctor": "doctor",
    "key": "key",
    "usage": "usage",
    "bench": "bench",
    "load": "load",
    "engines": "engines",
    "init": "init",
    "build": "build",
    "deploy": "deploy",
    "undeploy": "deploy",
    "launch": "launch",
    "proxy": "services",
    "reporter": "services",
    "bencher": "services",
    "router": "services",
}
_EXAMPLES = """\b
Examples:
  BACKEND=llama MODEL_SERVER_URL=http://127.0.0.1:8000 workergate up
  workergate ask "What is the capital of France?"
  workergate status
  workergate deploy endpoint.yaml
  workergate load -n 200 --rps 5
"""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"workergate_cli.commands.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(printable(str(error))) from None


@click.group(
    cls=_Commands, epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="workergate")
@click.option(
    "--env-file",
    type=click.Path(path_type=Path),
    envvar="WORKERGATE_ENV_FILE",
    help="Read settings from this file. The environment wins.  [default: ./.env, if there is one]",
)
def main(env_file: Path | None) -> None:
    """Turn a model server into a worker of Vast.ai Serverless."""
    load_env_files(env_file)
