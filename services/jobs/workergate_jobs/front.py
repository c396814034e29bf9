"""The service calls its front through this client. A call that fails raises a ClientError."""

import json
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from workergate.http.tracing import REQUEST_ID_HEADER
from workergate.jobs.messages import MOST_HEADER_BYTES, RUN_HEADER, Report, Run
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
        body = msgspec.json.encode(report)
        try:
            async with self._http.post(
                "http://front/", data=body, timeout=_REPORT_TIMEOUT
            ) as reply:
                reply.raise_for_status()
        except aiohttp.ClientError as error:
            raise ConnectionError(f"the front takes no report: {error}") from None

    async def aclose(self) -> None:
        await self._http.close()
