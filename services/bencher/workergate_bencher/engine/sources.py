"""Reading the user's code, its packages and its commit. These calls block."""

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
# A server may write such files too, so they count only where its arguments name them.
_CONFIGURATION = frozenset({".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".jinja"})
_BINARY = frozenset({".gguf", ".safetensors", ".onnx", ".pt", ".pth", ".bin", ".jar"})
_FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_MARKS_OF_FOREIGN_FOLDERS = ("pyvenv.cfg", "conda-meta", "up.lock", "CACHEDIR.TAG")
# What a server writes cannot be told from a user's edit once it has stopped, except by its name.
_OUTPUT_NAME = re.compile(
    r"(^|[_.-])(caches?|out|outputs?|results?|uploads?|logs?|stats|metrics|te?mp|torchinductor)"
    r"($|[_.-])",
    re.IGNORECASE,
)
_MOST_FOLDERS = _MOST_FILES = 2000  # the folder may be the user's home
_MOST_ENTRIES = 1000  # a subfolder with more holds data
_LARGEST_TEXT_BYTES = 1_000_000
_READ_VARIABLE = re.compile(rb"""(?:["']|\$\{?|env\.)([A-Z][A-Z\d_]+)""")


class Code(NamedTuple):
    digests: list[tuple[str, str, bool]]  # each file's name, what it holds, and if it came late
    variables: set[str]  # the names that it may read from its environment


def read_code(folder: Path, named: Iterable[str], started_at: float) -> Code:
    """Read the source files under `folder`, and those of the `named` words that are files.

    A file that was written after the engine's start may not be what runs. It is marked, so that the
    score does not hold for a later run that does start with it. If it is JSON, it is left out
    instead, which has the same effect, and also covers a server that writes it anew at each start.
    """
    files = {str(path.relative_to(folder)): path for path in _sources_under(folder)}
    for word in named:
        with contextlib.suppress(OSError, ValueError):  # most words are no paths
            if (path := folder / word).is_file() and _is_input(path):
                files[path.name if Path(word).is_absolute() else str(Path(word))] = path
    code = Code([], set())
    for name, path in sorted(files.items()):
        with contextlib.suppress(OSError):
            is_late = written_since(path, started_at)
            if is_late and path.suffix.lower() == ".json":
                continue
            if (size := path.stat().st_size) > _LARGEST_TEXT_BYTES:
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
        return min(status.st_mtime, status.st_ctime) > moment  # a copy may be dated in the future
    return False


def installed_packages(python: Path) -> list[str]:
    """Return the names and versions in that Python's environment, apart from workergate."""
    prefix = python.parent.parent
    patterns = (f"{lib}/python*/*-packages/*.dist-info" for lib in ("lib", "local/lib"))
    names = {path.stem.lower() for pattern in patterns for path in prefix.glob(pattern)}
    return sorted(name for name in names if not name.startswith("workergate-"))


def checked_out_commit(clone: Path) -> str:
    """Return the commit of a clone that is on no branch, as that of WORKER_REPO is."""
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
    """The nearest come first, so that a limit cuts off only those that are deep down."""
    waiting, files = collections.deque([folder]), 0
    for _ in range(_MOST_FOLDERS):
        if not waiting or files >= _MOST_FILES:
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
    """Return its source files and subfolders, or nothing if it is not the user's code."""
    is_output = _OUTPUT_NAME.search(folder.name) and not (folder / "__init__.py").exists()
    if not is_top and (is_output or any((folder / m).exists() for m in _MARKS_OF_FOREIGN_FOLDERS)):
        return []
    suffixes = tuple(_CODE)
    with os.scandir(folder) as listing:
        entries = listing if is_top else list(itertools.islice(listing, _MOST_ENTRIES + 1))
        if isinstance(entries, list) and len(entries) > _MOST_ENTRIES:
            log.warning("%s has too many entries for an edit in it to outdate the score", folder)
            return []
        return [
            Path(entry)
            for entry in entries
            if not entry.name.startswith(".") and entry.name not in _FOREIGN_FOLDERS
            if entry.name.lower().endswith(suffixes) or entry.is_dir()
        ]
