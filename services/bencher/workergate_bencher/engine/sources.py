"""Reading the user's code, its packages and its commit. These calls block."""

import collections
import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_CODE = frozenset(
    {".py", ".pyx", ".sh", ".js", ".mjs", ".cjs", ".ts", ".go", ".rs", ".rb", ".java", ".jl"}
    | {".lua", ".r", ".c", ".cc", ".cpp", ".cu", ".h"}
)
# A server may write such files too, so they count only where its arguments name them.
_CONFIGURATION = frozenset({".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".jinja"})
_BINARY = frozenset({".gguf", ".safetensors", ".onnx", ".pt", ".pth", ".bin", ".jar"})
_FOREIGN_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_MARKS_OF_FOREIGN_FOLDERS = ("pyvenv.cfg", "conda-meta", "up.lock")  # environments, STATE_DIR
_MOST_FOLDERS = _MOST_FILES = 2000  # the folder may be the user's home
_LARGEST_TEXT_BYTES = 1_000_000
_READ_VARIABLE = re.compile(rb"""(?:["']|\$\{?|env\.)([A-Z][A-Z\d_]+)""")


class Code(NamedTuple):
    digests: list[tuple[str, str]]  # each file's name, and what it holds
    variables: set[str]  # the names that it may read from its environment


def read_code(folder: Path, named: Iterable[str]) -> Code:
    """Read the source files under `folder`, and those of the `named` words that are files."""
    files = {str(path.relative_to(folder)): path for path in _sources_under(folder)}
    for word in named:
        with contextlib.suppress(OSError, ValueError):  # most words are no paths
            if (path := folder / word).is_file() and _is_input(path):
                files[path.name if Path(word).is_absolute() else str(Path(word))] = path
    code = Code([], set())
    for name, path in sorted(files.items()):
        with contextlib.suppress(OSError):
            if (size := path.stat().st_size) > _LARGEST_TEXT_BYTES:
                code.digests.append((name, str(size)))
                continue
            lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
            text = b"\n".join(filter(None, map(bytes.rstrip, lines)))
            code.digests.append((name, hashlib.sha256(text).hexdigest()))
            code.variables.update(map(bytes.decode, _READ_VARIABLE.findall(text)))
    return code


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
    is_program = path.stat().st_mode & 0o111 and not path.suffix
    known = path.suffix.lower() in _CODE | _CONFIGURATION | _BINARY
    return bool(known or is_program or "dockerfile" in path.name.lower())


def _sources_under(folder: Path) -> Iterator[Path]:
    """The nearest come first, so that a limit cuts off only those that are deep down."""
    waiting, files = collections.deque([folder]), 0
    for _ in range(_MOST_FOLDERS):
        if not waiting or files >= _MOST_FILES:
            return
        with contextlib.suppress(OSError):
            current = waiting.popleft()
            paths = sorted(path for path in current.iterdir() if not path.name.startswith("."))
            if current != folder and any(p.name in _MARKS_OF_FOREIGN_FOLDERS for p in paths):
                continue
            for path in paths:
                if path.suffix.lower() in _CODE and path.is_file():
                    files += 1
                    yield path
                elif path.name not in _FOREIGN_FOLDERS and path.is_dir():
                    waiting.append(path)
