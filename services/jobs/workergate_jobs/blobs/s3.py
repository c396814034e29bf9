"""These blobs are objects in an S3 bucket. The usual AWS_ variables say how to reach it."""

import contextlib
import datetime
import hashlib
import math
import os
from collections.abc import AsyncIterator, Iterator

from obstore.exceptions import BaseError
from obstore.store import S3Store

from workergate_jobs.blobs.interface import PIECE_BYTES, Content, Pieces

_PARTS_AT_ONCE = 2  # each part of an upload holds 5 MB
_RETRY_FOR = datetime.timedelta(seconds=10)
_LONGEST_SILENCE = datetime.timedelta(seconds=45)  # a connection may die without a word
_LONGEST_TRANSFER = datetime.timedelta(hours=6)  # a slow client sets the pace of a download


class S3Blobs:
    is_remote = True

    def __init__(self, url: str, keys: tuple[str, str] | None = None) -> None:
        self._url = url
        endpoints = (os.environ.get(f"AWS_ENDPOINT{end}", "") for end in ("", "_URL", "_URL_S3"))
        is_plain = any(each.lower().startswith("http://") for each in endpoints)
        self._store = S3Store.from_url(
            url,
            config={"access_key_id": keys[0], "secret_access_key": keys[1]} if keys else None,
            client_options={
                "allow_http": is_plain,
                "timeout": _LONGEST_TRANSFER,
                "read_timeout": _LONGEST_SILENCE,
            },
            retry_config={"retry_timeout": _RETRY_FOR},
        )

    async def identify(self) -> str:
        return hashlib.sha256(self._url.encode()).hexdigest()[:12]

    async def put(self, name: str, content: Content, *, durable: bool = True) -> None:
        failures: list[Exception] = []

        async def pieces() -> AsyncIterator[bytes]:
            assert not isinstance(content, bytes)
            try:
                async for piece in content:
                    yield piece
            except Exception as error:  # the library would raise it as one of its own
                failures.append(error)
                raise

        try:
            with _as_os_errors():
                body = content if isinstance(content, bytes) else pieces()
                await self._store.put_async(name, body, max_concurrency=_PARTS_AT_ONCE)
        except Exception as error:
            raise (failures[0] if failures else error) from None

    async def read(self, name: str) -> Pieces:
        with _as_os_errors():
            async for piece in (await self._store.get_async(name)).stream(PIECE_BYTES):
                yield bytes(piece)

    async def mark(self, name: str) -> bool:
        # Not every store has conditional writes. The job's claim keeps other runners away.
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            await self._store.head_async(name)
            return False
        await self.put(name, b"")
        return True

    async def delete(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), _as_os_errors():
                await self._store.delete_async(name)

    async def delete_folder(self, folder: str) -> None:
        async for page in self.names(folder):
            await self.delete(*(f"{folder}/{name}" for name in page))

    async def names(self, folder: str) -> AsyncIterator[list[str]]:
        with _as_os_errors():
            async for page in self._store.list_async(folder, chunk_size=500):
                yield [each["path"].rpartition("/")[2] for each in page]

    async def free_bytes(self) -> float:
        return math.inf


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        raise ConnectionError(str(error).partition("\n")[0]) from None
