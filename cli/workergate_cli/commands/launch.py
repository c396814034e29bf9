"""`workergate launch` runs a profile's own engine, without the worker."""

from pathlib import Path

import click

from workergate_cli.launch.own_engine import exec_engine


@click.command(epilog="Example: workergate launch my-model.yaml --port 8000")
@click.argument("profile", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(1, 65535), default=18000, show_default=True)
@click.option("--compose", is_flag=True, hidden=True)
def launch(profile: Path, port: int, compose: bool) -> None:
    """Run a profile's own engine alone, after installing its packages.

    `workergate up`, Compose and the images start the engine with this.
    """
    exec_engine(profile.absolute(), port, compose=compose)
