"""`python -m workergate_cli.launch.pod FOLDER`: the first step of a Kubernetes pod.

The containers of the engine and of Redis have nothing of ours. They are given our scripts in
FOLDER, with `start.sh`, which starts the engine as its profile says.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR
from workergate.settings import read_settings
from workergate_cli.launch.engine_command import engine_command, own_engine


def start_script(folder: Path, environ: Mapping[str, str]) -> str:
    """`environ` is the engine's too. Its values are not copied, since they may be secret."""
    settings = read_settings(environ)
    if settings.hosts_a_file:
        raise SetupError("the chart cannot host a worker.py; give the model a profile instead")
    profile = load_profile(settings)
    if not (profile.launch.command and profile.engine_url):
        return "echo 'Error: the profile starts no engine; give it a `launch` section'; exit 1\n"
    added: dict[str, str] = {}
    if (command := own_engine(profile, settings)) is None:
        command = engine_command(profile.launch, profile.engine_url, environ, images=str(folder))
        added = {
            name: text for name, text in command.environment.items() if text != environ.get(name)
        }
    exports = [f"export {shlex.quote(f'{name}={text}')}\n" for name, text in added.items()]
    words = ["sh", str(folder / "run-engine.sh"), *command.words]
    return "".join(exports) + f"exec {shlex.join(words)}\n"


def main(folder: Path) -> None:
    try:
        (folder / "start.sh").write_text(start_script(folder, os.environ))
    except SetupError as error:
        sys.exit(f"Error: {error}")
    for file in filter(Path.is_file, (*IMAGES_DIR.iterdir(), *CONFIG_DIR.glob("*redis*"))):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
