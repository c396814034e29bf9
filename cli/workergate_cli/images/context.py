"""This module packs the build context for `images/engine.Dockerfile` and `model.Dockerfile`.

Our own files come from the running packages, so a checkout and an installed wheel build alike.
"""

import importlib.resources
import io
import os
import re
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

Files = dict[str, Path | bytes]  # The keys are the files' names in the context.

_PARTS = ("", "_bencher", "_cli", "_host", "_proxy", "_reporter", "_router")
OWN_DOCKERFILE = ".dockerfile"
# These files are left out, so that no key ends up in a registry.
_HIDDEN = ["**/.*", "**/__pycache__"]
_ASKS_FOR_HIDDEN = re.compile(r"!(.*/)?\.[^/]")
_NEVER_PACKED = ["**/*.env", "**/.env.*", "**/router-keys", "endpoint.yaml"]
# A folder with one of these files is a virtual environment or a STATE_DIR.
_MARKS_OF_LOCAL_FOLDERS = ("pyvenv.cfg", "up.lock", "router-api-key")
_PRIVATE_KEY = re.compile(
    # This matches PEM and similar formats, also inside JSON. It needs the key's body, so code that
    # only mentions the BEGIN line does not match.
    rb"""-BEGIN [A-Z\d ]*PRIVATE KEY(?: BLOCK)?-[-\s\\\w:,.()"'+]{0,200}?[A-Za-z\d+/]{40}"""
    rb"|\APuTTY-User-Key-File-"
    # The binary formats, DER and PKCS #12, begin with a sequence and its version.
    rb"|\A\x30(?:\x82..|\x81.|.)\x02\x01[\x00\x01\x03][\x02\x04\x30]",
    re.DOTALL,
)
# Only the start of each file is searched, because the folder may hold the model's weights.
_SEARCHED_BYTES = 1_000_000


def build_context(model: Files | None = None) -> IO[bytes]:
    parts = ("engine", "model") if model else ("engine",)
    dockerfile = b"\n".join((IMAGES_DIR / f"{part}.Dockerfile").read_bytes() for part in parts)
    files: Files = {"Dockerfile": dockerfile, **(model or {})}
    files |= {name: IMAGES_DIR / name for name in ("install-runtime.sh", "requirements.lock")}
    for package in (f"workergate{part}" for part in _PARTS):
        files |= _files_under(Path(str(importlib.resources.files(package))), f"packages/{package}")
    files |= _files_under(CONFIG_DIR, "packages/workergate/config")
    files |= _files_under(IMAGES_DIR, "packages/workergate/images")
    return _archive(files)


def dockerfile_context(folder: Path, dockerfile: Path) -> IO[bytes]:
    """Return the context for the user's own Dockerfile, filtered like the model's files."""
    # Docker drops these two files after reading them, so `COPY . .` does not copy them.
    ignored = f"{OWN_DOCKERFILE}\n.dockerignore\n".encode()
    return _archive({**_users_files(folder), OWN_DOCKERFILE: dockerfile, ".dockerignore": ignored})


def _archive(files: Files) -> IO[bytes]:
    """Return the files as a tar archive. It is on disk, because it may hold a model's weights."""
    context = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    try:
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, source in sorted(files.items()):
                with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
                    # By default, an entry is owned by root and readable by all.
                    entry = tarfile.TarInfo(name)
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
    return {
        "model-packages/install.sh": IMAGES_DIR / "install-packages.sh",
        "model-packages/requirements.txt": requirements_of(launch).encode(),
        "model-packages/system.txt": " ".join(launch.system_packages).encode(),
        **{f"model/{name}": path for name, path in _users_files(profile.parent).items()},
        f"model/{profile.name}": profile,
    }


def _users_files(folder: Path) -> dict[str, Path]:
    """Return the folder's files without keys, local state and what `.dockerignore` names."""
    patterns = []
    if (ignore := folder / ".dockerignore").is_file():
        lines = map(str.strip, read_user_text(ignore).splitlines())
        patterns += [line for line in lines if line and not line.startswith("#")]
    files = _files_under(folder, "", *patterns)
    for path in files.values():
        try:
            with path.open("rb") as file:
                beginning = file.read(_SEARCHED_BYTES)
        except OSError as error:
            raise SetupError(f"cannot pack {path}: {error.strerror}") from None
        if _PRIVATE_KEY.search(beginning):
            raise SetupError(
                f"{path} holds a private key, which anyone with the image could read; "
                "move it out of the folder, or list it in .dockerignore"
            )
    return files


def _files_under(folder: Path, prefix: str, *patterns: str) -> dict[str, Path]:
    # The last pattern wins, so a hidden file is packed only if `!NAME` asks for that very file.
    asked = [
        p for p in patterns if _ASKS_FOR_HIDDEN.match(p) and (folder / p.lstrip("!/")).is_file()
    ]
    names = exclude_paths(str(folder), [*patterns, *_HIDDEN, *asked, *_NEVER_PACKED])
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
    return {str(Path(prefix, name)): folder / name for name in names if (folder / name).is_file()}
