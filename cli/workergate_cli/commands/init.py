"""`workergate init` writes a model server, a profile and an endpoint's file to start from."""

import os
import re
import shlex
from pathlib import Path

import click

from workergate.errors import SetupError
from workergate.runtime.paths import CONFIG_DIR

_TEMPLATE = CONFIG_DIR / "template"


@click.command(epilog="Example: workergate init my-model")
@click.argument("folder", type=click.Path(path_type=Path), default=".")
def init(folder: Path) -> None:
    """Write a small model server, its profile, and the file that deploys it on Vast.

    They go in FOLDER, by default the current one. No file is overwritten.
    """
    name = "model" if (name := folder.resolve().name) in ("", "endpoint") else name
    profile, server, endpoint = (folder / n for n in (f"{name}.yaml", "server.py", "endpoint.yaml"))
    files = {profile: "profile.yaml", server: "server.py", endpoint: "endpoint.yaml"}
    plain_name = "-".join(re.findall(r"[a-z\d]+", name.lower())) or "model"
    if taken := [str(path) for path in files if path.exists()]:
        raise SetupError(f"there is already {' and '.join(taken)}; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, template in files.items():
            text = (_TEMPLATE / template).read_text().replace("MODEL-NAME", plain_name)
            path.write_bytes(os.fsencode(text.replace("PROFILE-FILE", shlex.quote(profile.name))))
    except OSError as error:
        raise SetupError(f"cannot write {error.filename}: {error.strerror}") from None
    click.echo(f"Wrote {server} and {profile}. Serve them with:\n")
    click.echo(f"    ENGINE_PROFILE={shlex.quote(str(profile))} workergate up")
    click.echo(f"\nTo run them on Vast, follow the steps in {endpoint}.")
