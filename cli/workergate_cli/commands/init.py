"""`workergate init` writes a model server and a profile for the user to start from."""

import shlex
from pathlib import Path

import click

from workergate.errors import SetupError
from workergate.runtime.paths import CONFIG_DIR

_TEMPLATE = CONFIG_DIR / "template"


@click.command(epilog="Example: workergate init my-model")
@click.argument("folder", type=click.Path(path_type=Path), default=".")
def init(folder: Path) -> None:
    """Write a small model server and its profile, ready to serve.

    They go in FOLDER, by default the current one. No file is overwritten.
    """
    profile, server = folder / f"{folder.resolve().name or 'model'}.yaml", folder / "server.py"
    files = {profile: _TEMPLATE / "profile.yaml", server: _TEMPLATE / "server.py"}
    if taken := [str(path) for path in files if path.exists()]:
        raise SetupError(f"there is already {' and '.join(taken)}; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, template in files.items():
            path.write_bytes(template.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(f"Wrote {server} and {profile}. Serve them with:\n")
    click.echo(f"    ENGINE_PROFILE={shlex.quote(str(profile))} workergate up")
