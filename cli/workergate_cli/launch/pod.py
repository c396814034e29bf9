"""`python -m workergate_cli.launch.pod FOLDER FILES IMAGE` is the first step of a Kubernetes pod.

The engine's and Redis's containers hold none of our code. This step puts our scripts in FOLDER for
them, with a `start.sh` that starts the engine as its profile says. IMAGE is the kind of image that
the engine runs in. FILES are copied to local/, because an upgrade changes the ConfigMap while the
old pods are still serving.
"""

import enum
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.profiles.schema import Launch
from workergate.runtime.files import replace_file
from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR
from workergate.settings import read_settings
from workergate_cli.launch.engine_command import engine_command, own_engine

# The script holds no key. It reads ENGINE_API_KEY when it runs, and trims it like a setting.
_KEY_MARK = "\0"
_READ_KEY = (
    """key=$(printf %s "${ENGINE_API_KEY:-}" | tr -d '\\t\\r\\n' | sed 's/^ *//; s/ *$//')\n"""
)


class Image(enum.Enum):
    SERVICES = "services"  # This is our own image, which has no engine.
    PACKED = "packed"  # `workergate build` made this image.
    OTHER = "other"


def start_script(folder: Path, image: Image, environ: Mapping[str, str]) -> str:
    """Return the text of `start.sh`. The engine's container has the same `environ`."""
    settings = read_settings(environ)
    if settings.hosts_a_file:
        raise SetupError("the chart cannot host a worker.py; give the model a profile instead")
    profile = load_profile(settings)
    launch, steps = profile.launch, []
    if not (launch.command and profile.engine_url):
        return "echo 'Error: the profile starts no engine; give it a `launch` section'; exit 1\n"
    _check_image(launch, image)
    if image is Image.OTHER or (command := own_engine(profile, settings)) is None:
        key = _KEY_MARK if settings.engine_api_key else ""
        command = engine_command(launch, profile.engine_url, environ, images=str(folder), key=key)
        of_a_container = launch.compose.get("environment", {})
        steps = [
            ["export", f"{name}={text}"]
            for name, text in (of_a_container | command.environment).items()
            if text != environ.get(name)
        ]
        steps += [["cd", launch.folder]] if launch.folder else []
    steps.append(["exec", "sh", str(folder / "run-engine.sh"), *command.words])
    script = "".join(f"{shlex.join(words)}\n" for words in steps)
    return _READ_KEY + script.replace(_KEY_MARK, "'\"$key\"'")


def _check_image(launch: Launch, image: Image) -> None:
    runs_our_python = "{python}" in launch.command.lower()
    if image is Image.OTHER and (launch.packages or runs_our_python):
        raise SetupError(
            "the profile's `packages` or {python} need workergate in the engine's image; "
            "leave out the model's `backend` and `image`, or pack it with `workergate build`"
        )
    is_example = runs_our_python and not launch.folder
    if image is Image.SERVICES and launch.needs_own_image and not is_example:
        raise SetupError(
            "the profile's engine needs an image of its own; give the model a `backend` or `image`"
        )


def main(folder: Path, files: Path, image: Image) -> None:
    _copy(files.iterdir(), Path("local"))
    try:
        # The user's arguments may be private. The engine reads them through the pod's `fsGroup`.
        replace_file(folder / "start.sh", start_script(folder, image, os.environ).encode(), 0o640)
    except SetupError as error:
        sys.exit(f"Error: {error}")
    _copy((*IMAGES_DIR.iterdir(), *CONFIG_DIR.glob("*redis*")), folder)


def _copy(paths: Iterable[Path], folder: Path) -> None:
    for file in filter(Path.is_file, paths):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Image(sys.argv[3]))
