"""The files that `images/engine.Dockerfile` and `images/model.Dockerfile` copy.

Ours are taken from the running packages, so a checkout and an installed wheel build alike.
"""

import importlib.resources
import io
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from docker.utils.build import exclude_paths

from workergate.errors import SetupError
from workergate.profiles.launch import requirements_of
from workergate.profiles.schema import Launch
from workergate.runtime.files import read_user_text
from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR

Files = dict[str, Path | bytes]  # by their names in the context

_PARTS = ("", "_bencher", "_cli", "_host", "_proxy", "_reporter", "_router")
_LEFT_OUT = ["**/.*", "**/*.env", "**/__pycache__"]  # keys must not travel to a registry
_MARKS_OF_LOCAL_FOLDERS = ("pyvenv.cfg", "up.lock", "router-api-key")  # environments, STATE_DIR


def build_context(model: Files | None = None) -> IO[bytes]:
    """In a temporary file, because a model's folder may hold its weights."""
    parts = ("engine", "model") if model else ("engine",)
    dockerfile = b"\n".join((IMAGES_DIR / f"{part}.Dockerfile").read_bytes() for part in parts)
    files: Files = {"Dockerfile": dockerfile, **(model or {})}
    files |= {name: IMAGES_DIR / name for name in ("install-runtime.sh", "requirements.lock")}
    for package in (f"workergate{part}" for part in _PARTS):
        files |= _files_under(Path(str(importlib.resources.files(package))), f"packages/{package}")
    files |= _files_under(CONFIG_DIR, "packages/workergate/config")
    files |= _files_under(IMAGES_DIR, "packages/workergate/images")

    context = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    try:
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, source in sorted(files.items()):
                with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                    entry = tarfile.TarInfo(name)  # owned by root, readable by all
                    entry.size = file.seek(0, os.SEEK_END)
                    if isinstance(source, Path) and source.stat().st_mode & 0o100:
                        entry.mode = 0o755
                    file.seek(0)
                    archive.addfile(entry, file)
    except OSError as error:
        raise SetupError(f"cannot pack {error.filename or 'the files'}: {error.strerror}") from None
    context.seek(0)
    return context


def model_files(profile: Path, launch: Launch) -> Files:
    """A user's folder, without what belongs to this machine and what `.dockerignore` names."""
    folder, left_out = profile.parent, []
    if (ignore := folder / ".dockerignore").is_file():
        lines = map(str.strip, read_user_text(ignore).splitlines())
        left_out += [line for line in lines if line and not line.startswith("#")]
    return {
        "model-packages/install.sh": IMAGES_DIR / "install-packages.sh",
        "model-packages/requirements.txt": requirements_of(launch).encode(),
        "model-packages/system.txt": " ".join(launch.system_packages).encode(),
        f"model/{profile.name}": profile,
        **_files_under(folder, "model", *left_out),
    }


def _files_under(folder: Path, place: str, *left_out: str) -> Files:
    names = exclude_paths(str(folder), [*left_out, *_LEFT_OUT])  # the last pattern wins
    local = {Path(name).parent for name in names if Path(name).name in _MARKS_OF_LOCAL_FOLDERS}
    if Path() in local:
        raise SetupError(
            f"{folder} is an environment or a STATE_DIR; give the model its own folder"
        )
    names = {name for name in names if local.isdisjoint(Path(name).parents)}
    for path in (folder / name for name in names):
        if path.is_symlink() and not path.is_file():
            raise SetupError(
                f"{path} is a link, but to no file; copy it, or list it in .dockerignore"
            )
    return {f"{place}/{name}": folder / name for name in names if (folder / name).is_file()}
