"""These functions make one attempt at an upload or a webhook.

Each returns the receiver's answer, or raises SendError.
"""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import AsyncIterator, Collection

import aiohttp

from workergate import __version__
from workergate.jobs.addresses import NOT_PUBLIC, are_public, is_listed, read_url
from workergate.jobs.delivery import Target
from workergate.runtime.http_client import describe_failure
from workergate_jobs.deliveries.rules import AttemptResult, upload_headers
from workergate_jobs.deliveries.signing import webhook_headers
from workergate_jobs.records import StoredReply

_CONNECT_S = 10
_ANSWER_S = 30
_MIN_BYTES_PER_S = 100_000
_ERROR_BYTES = 4096
# S3, Google and Azure all write their error codes this way.
_ERROR_CODE = re.compile(rb"<Code>([\w.]{1,64})</Code>")


class SendError(Exception):
    """An attempt got no answer.

    The message is logged and shown to the client, so it must hold no part of a URL but the host.
    """

    def __init__(self, message: str, *, unsent: bool = False) -> None:
        super().__init__(message)
        self.unsent = unsent


async def post_webhook(
    target: Target, name: str, body: bytes, allowed_hosts: Collection[str]
) -> AttemptResult:
    headers = webhook_headers(name, body, target.secret, time.time()) | target.headers
    headers["Content-Type"] = "application/json"
    return await _send("POST", target.url, body, len(body), headers, allowed_hosts)


async def put_result(
    target: Target, reply: StoredReply, pieces: AsyncIterator[bytes], allowed_hosts: Collection[str]
) -> AttemptResult:
    headers = upload_headers(target, reply)
    return await _send("PUT", target.url, pieces, reply.size, headers, allowed_hosts)


async def _send(
    method: str,
    address: str,
    body: bytes | AsyncIterator[bytes],
    size: int,
    headers: dict[str, str],
    allowed_hosts: Collection[str],
) -> AttemptResult:
    url = read_url(address)
    guard = None if is_listed(url, allowed_hosts) else _public_socket
    headers = {"user-agent": f"workergate/{__version__}", **headers, "content-length": str(size)}
    allowed_s = _ANSWER_S + size / _MIN_BYTES_PER_S
    timeout = aiohttp.ClientTimeout(allowed_s, connect=_CONNECT_S)
    connector = aiohttp.TCPConnector(socket_factory=guard)
    try:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=timeout, skip_auto_headers=["content-type"]
            ) as http,
            http.request(method, url, data=body, headers=headers, allow_redirects=False) as reply,
        ):
            code = await _error_code(reply) if method == "PUT" and reply.status >= 300 else ""
            return AttemptResult(reply.status, code, reply.headers.get("Retry-After", ""))
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise SendError(describe_failure(error), unsent=unsent) from None
    except ValueError:
        raise SendError("the URL's user name, password or type cannot be sent") from None


async def _error_code(reply: aiohttp.ClientResponse) -> str:
    text = b""
    with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
        while chunk := await reply.content.read(_ERROR_BYTES - len(text)):
            text += chunk
    found = _ERROR_CODE.search(text)
    return found[1].decode() if found else ""


def _public_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket only for a public address.

    Checking at connection time covers a name that resolves differently than it did at submission.
    """
    family, kind, protocol, _, address = info
    if not are_public([address[0]]):
        raise OSError(0, NOT_PUBLIC)
    return socket.socket(family, kind, protocol)
