"""These blobs are files in a folder, which several routers may share."""

import asyncio
import contextlib
import itertools
import os
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from workergate.errors import SetupError
from workergate.runtime.files import flush_folder, replace_file
from workergate.settings.keys import kept_secret
from workergate_jobs.blobs.interface import PIECE_BYTES, Content, Pieces, in_large_pieces

_DRAFT = ".draft"
_ABANDONED_AFTER_S = 3600
_PAGE = 500


class FolderBlobs:
    is_remote = False

    def __init__(self, path: Path, worker_name: str = "") -> None:
        self._path = path
        self._worker_name = worker_name

    async def identify(self) -> str:
        try:
            return await asyncio.to_thread(self._kept_id)
        except SetupError as error:
            raise OSError(str(error)) from None

    def _kept_id(self) -> str:
        """Return the folder's id, which is new if another worker had it.

        The folder may be a copy, and two workers with one id would take each other's jobs. Under a
        new id, the folder's jobs are restored from their records.
        """
        id_file, owner_file, name = self._path / "id", self._path / "worker", self._worker_name
        if name and kept_secret(owner_file, lambda: name) != name:
            id_file.unlink(missing_ok=True)
            replace_file(owner_file, name.encode())
        return kept_secret(id_file)[:12]

    async def put(self, name: str, content: Content, *, durable: bool = True) -> None:
        path, mode = self._path / name, "wb"
        try:
            async for piece in in_large_pieces(content):
                is_last = isinstance(content, bytes) or len(piece) < PIECE_BYTES
                await _to_its_end(_write, path, mode, piece, is_last, durable)
                mode = "ab"
        except BaseException:
            with contextlib.suppress(OSError):
                _draft_of(path).unlink()
            raise

    async def read(self, name: str) -> Pieces:
        for offset in itertools.count(0, PIECE_BYTES):
            yield (piece := await asyncio.to_thread(_read, self._path / name, offset))
            if len(piece) < PIECE_BYTES:
                return

    async def mark(self, name: str) -> bool:
        return await asyncio.to_thread(_mark, self._path / name)

    async def delete(self, *names: str) -> None:
        await asyncio.to_thread(_delete, [self._path / name for name in names])

    async def delete_folder(self, folder: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._path / folder, ignore_errors=True)

    async def names(self, folder: str) -> AsyncIterator[list[str]]:
        names = _names(self._path / folder)
        while page := await asyncio.to_thread(lambda: list(itertools.islice(names, _PAGE))):
            yield page

    async def free_bytes(self) -> float:
        return (await asyncio.to_thread(shutil.disk_usage, self._path)).free


async def _to_its_end(write: Callable[..., None], *arguments: object) -> None:
    """Write in a thread. A cancellation waits for it, so that no file appears after a clean-up."""
    writing = asyncio.get_running_loop().run_in_executor(None, write, *arguments)
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        await asyncio.gather(writing, return_exceptions=True)
        raise


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + _DRAFT)


def _write(path: Path, mode: str, piece: bytes, is_last: bool, durable: bool) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with (draft := _draft_of(path)).open(mode) as file:
        file.write(piece)
        if is_last and durable:
            file.flush()
            os.fsync(file.fileno())
    if is_last:
        draft.replace(path)
        if durable:
            flush_folder(path.parent)


def _read(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def _mark(path: Path) -> bool:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    flush_folder(path.parent)
    return True


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
        _draft_of(path).unlink(missing_ok=True)


def _names(folder: Path) -> Iterator[str]:
    """Yield the folder's blobs, and remove the drafts that a killed service has left."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.endswith(_DRAFT):
                yield entry.name
                continue
            with contextlib.suppress(FileNotFoundError):
                if entry.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    Path(entry).unlink()
