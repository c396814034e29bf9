"""These blocking calls read the user's code, its installed packages and its commit."""

import collections
import contextlib
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger(__name__)

_CODE = frozenset(
    {".py", ".pyx", ".sh", ".js", ".mjs", ".cjs", ".ts", ".go", ".rs", ".rb", ".java", ".jl"}
    | {".lua", ".r", ".c", ".cc", ".cpp", ".cu", ".h"}
)
# A server may write such files itself, so they count only if its arguments name them.
_CONFIGURATION = frozenset({".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".jinja"})
_BINARY = frozenset({".gguf", ".safetensors", ".onnx", ".pt", ".pth", ".bin", ".jar"})
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_SKIP_MARKERS = ("pyvenv.cfg", "conda-meta", "up.lock", "CACHEDIR.TAG")
# Once a server has stopped, only the name tells a file that it wrote from a user's edit.
_OUTPUT_NAME = re.compile(
    r"(^|[_.-])(caches?|out|outputs?|results?|uploads?|logs?|stats|metrics|te?mp|torchinductor)"
    r"($|[_.-])",
    re.IGNORECASE,
)
# The limits matter because the folder may be the user's home.
_MAX_FOLDERS = _MAX_FILES = 2000
_MAX_ENTRIES = 1000  # A subfolder with more entries is taken to hold data.
_MAX_TEXT_BYTES = 1_000_000
_READ_VARIABLE = re.compile(rb"""(?:["']|\$\{?|env\.)([A-Z][A-Z\d_]+)""")


class Code(NamedTuple):
    # Each entry is a file's name, its digest, and whether it was written after the engine started.
    digests: list[tuple[str, str, bool]]
    variables: set[str]  # the environment variables that the code may read


def read_code(folder: Path, named: Iterable[str], started_at: float) -> Code:
    """Read the source files under `folder`, and those of the `named` words that are files.

    A file that was written after the engine started may not be what is running. Its entry is
    flagged, so that the score does not hold for a later run that does start with that file. A JSON
    file is left out instead. That has the same effect, and also suits a server that rewrites the
    file at each start.
    """
    files = {str(path.relative_to(folder)): path for path in _sources_under(folder)}
    for word in named:
        with contextlib.suppress(OSError, ValueError):  # Most words are not paths.
            if (path := folder / word).is_file() and _is_input(path):
                files[path.name if Path(word).is_absolute() else str(Path(word))] = path
    code = Code([], set())
    for name, path in sorted(files.items()):
        with contextlib.suppress(OSError):
            is_late = written_since(path, started_at)
            if is_late and path.suffix.lower() == ".json":
                continue
            if (size := path.stat().st_size) > _MAX_TEXT_BYTES:
                code.digests.append((name, str(size), is_late))
                continue
            lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
            text = b"\n".join(filter(None, map(bytes.rstrip, lines)))
            code.digests.append((name, hashlib.sha256(text).hexdigest(), is_late))
            code.variables.update(map(bytes.decode, _READ_VARIABLE.findall(text)))
    return code


def written_since(path: Path, moment: float) -> bool:
    with contextlib.suppress(OSError):
        status = path.stat()
        # A copied file may have an mtime in the future.
        return min(status.st_mtime, status.st_ctime) > moment
    return False


def installed_packages(python: Path) -> list[str]:
    """Return the names and versions in that Python's environment, apart from workergate."""
    prefix = python.parent.parent
    patterns = (f"{lib}/python*/*-packages/*.dist-info" for lib in ("lib", "local/lib"))
    names = {path.stem.lower() for pattern in patterns for path in prefix.glob(pattern)}
    return sorted(name for name in names if not name.startswith("workergate-"))


def checked_out_commit(clone: Path) -> str:
    """Return the commit of a clone with a detached HEAD, such as the clone of WORKER_REPO."""
    with contextlib.suppress(OSError, ValueError):
        return (clone / ".git/HEAD").read_text().strip()[:12]
    return ""


def _is_input(path: Path) -> bool:
    if path.suffix.lower() == ".json" and _OUTPUT_NAME.search(path.stem):
        return False
    is_program = path.stat().st_mode & 0o111 and not path.suffix
    known = path.suffix.lower() in _CODE | _CONFIGURATION | _BINARY
    return bool(known or is_program or "dockerfile" in path.name.lower())


def _sources_under(folder: Path) -> Iterator[Path]:
    """Yield source files breadth first, so that a limit cuts off only the deepest ones."""
    waiting, files = collections.deque([folder]), 0
    for _ in range(_MAX_FOLDERS):
        if not waiting or files >= _MAX_FILES:
            break
        with contextlib.suppress(OSError):
            current = waiting.popleft()
            for path in sorted(_worth_reading(current, is_top=current == folder)):
                if path.is_dir():
                    waiting.append(path)
                elif path.is_file():
                    files += 1
                    yield path
    if waiting:
        log.warning(
            "%s is too large to read whole, so an edit in %s or deeper does not outdate the "
            "score; give the server a folder of its own",
            *(folder, waiting[0]),
        )


def _worth_reading(folder: Path, *, is_top: bool) -> list[Path]:
    """Return a folder's source files and subfolders, or nothing if it is not the user's code."""
    is_output = _OUTPUT_NAME.search(folder.name) and not (folder / "__init__.py").exists()
    if not is_top and (is_output or any((folder / m).exists() for m in _SKIP_MARKERS)):
        return []
    suffixes = tuple(_CODE)
    with os.scandir(folder) as listing:
        entries = listing if is_top else list(itertools.islice(listing, _MAX_ENTRIES + 1))
        if isinstance(entries, list) and len(entries) > _MAX_ENTRIES:
            log.warning("%s has too many entries for an edit in it to outdate the score", folder)
            return []
        return [
            Path(entry)
            for entry in entries
            if not entry.name.startswith(".") and entry.name not in _SKIPPED_FOLDERS
            if entry.name.lower().endswith(suffixes) or entry.is_dir()
        ]
