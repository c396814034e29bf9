"""The files that `images/engine.Dockerfile` copies.

They are taken from the running packages, so a checkout and an installed wheel build alike.
"""

import importlib.resources
import io
import tarfile
from pathlib import Path

from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR

_PARTS = ("", "_bencher", "_cli", "_host", "_proxy", "_reporter", "_router")


def build_context() -> io.BytesIO:
    files = {"Dockerfile": IMAGES_DIR / "engine.Dockerfile"}
    files |= {name: IMAGES_DIR / name for name in ("install-runtime.sh", "requirements.lock")}
    for package in (f"workergate{part}" for part in _PARTS):
        files |= _files_under(Path(str(importlib.resources.files(package))), package)
    files |= _files_under(CONFIG_DIR, "workergate/config")
    files |= _files_under(IMAGES_DIR, "workergate/images")

    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, path in sorted(files.items()):
            content = path.read_bytes()
            entry = tarfile.TarInfo(name)  # owned by root, readable by all
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)
    return context


def _files_under(folder: Path, place: str) -> dict[str, Path]:
    """Without hidden files: a `.env` among them would take its keys to a registry."""
    inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        f"packages/{place}/{path.as_posix()}": folder / path
        for path in inside
        if not any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    }
