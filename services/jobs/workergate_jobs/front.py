"""The service calls its front through this client. A call that fails raises a ClientError."""

import json
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from workergate.http.tracing import REQUEST_ID_HEADER
from workergate.jobs.messages import (
    DESTINATION_PATH,
    MOST_HEADER_BYTES,
    OWN_ERROR_HEADER,
    RUN_HEADER,
    Admission,
    Destination,
    Report,
    Run,
    decode_error,
)
from workergate_jobs.blobs.interface import Content

_REPORT_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Front:
    def __init__(self, socket: str) -> None:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket, limit=0),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding"),
            auto_decompress=False,
            max_field_size=MOST_HEADER_BYTES,
        )

    def send(self, run: Run, route: str, payload: Content) -> Any:
        """Return a context manager with the front's reply."""
        headers = {
            RUN_HEADER: json.dumps(msgspec.to_builtins(run)),
            REQUEST_ID_HEADER: run.id,
            "Content-Type": "application/json",
        }
        url = URL(f"http://front{quote(route)}", encoded=True)
        return self._http.post(url, data=payload, headers=headers, allow_redirects=False)

    async def report(self, report: Report) -> None:
        """Send a report, or raise one of REDIS_ERRORS."""
        await self._call("/", report)

    async def admit_line(self, line: Destination) -> Admission:
        """Like `report`, but raise HttpError if no worker would take the line."""
        return msgspec.json.decode(await self._call(DESTINATION_PATH, line), type=Admission)

    async def _call(self, path: str, message: object) -> bytes:
        url, body = f"http://front{path}", msgspec.json.encode(message)
        try:
            async with self._http.post(url, data=body, timeout=_REPORT_TIMEOUT) as reply:
                if OWN_ERROR_HEADER in reply.headers and reply.status < 500:
                    raise decode_error(reply.status, await reply.read())
                reply.raise_for_status()
                return await reply.read()
        except aiohttp.ClientError as error:
            raise ConnectionError(f"the front takes no call: {error}") from None

    async def aclose(self) -> None:
        await self._http.close()
