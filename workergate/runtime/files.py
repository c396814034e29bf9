"""This module reads the user's files, and writes ours privately and atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workergate.errors import SetupError

Pieces = tuple[bytes | memoryview, ...]


def read_user_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def draft_of(path: Path, content: bytes | Pieces, mode: int, durable: bool) -> Iterator[Path]:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(content if isinstance(content, tuple) else (content,))
            draft.chmod(mode)
            if durable:
                file.flush()
                os.fsync(descriptor)
        yield draft
        if durable:
            flush_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Create a folder, or restrict an existing one, so that only this user can read it."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; check STATE_DIR") from None


def flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(
    path: Path,
    content: bytes | Pieces,
    mode: int = 0o600,
    *,
    durable: bool = True,
    owner: tuple[int, int] | None = None,
) -> None:
    """Replace a file atomically. `owner` is the ids of a user and a group.

    A durable file survives a power cut, but its fsync may wait behind a model's download.
    """
    with draft_of(path, content, mode, durable) as draft:
        if owner:
            os.chown(draft, *owner)
        draft.replace(path)


def create_private_file(path: Path, content: bytes) -> None:
    """Create a file atomically. Raise FileExistsError if another process created it first."""
    with draft_of(path, content, 0o600, durable=True) as draft:
        path.hardlink_to(draft)
