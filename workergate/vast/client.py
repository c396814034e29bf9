"""This client calls a control plane: Vast's console and autoscaler, or a router that is both."""

import asyncio
import contextlib
import functools
import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import aiohttp
import msgspec
from yarl import URL

from workergate.errors import SetupError
from workergate.payloads.error_text import error_text
from workergate.runtime.http_client import control_plane_connector, describe_failure
from workergate.runtime.trust import RouterTrust

T = TypeVar("T")

_CALL_TIMEOUT = aiohttp.ClientTimeout(total=10)
# URLs and decoders are cached, because a load test needs them a thousand times a second.
cached_url = functools.lru_cache(maxsize=1024)(URL)
_decoder: Callable[[Any], Any] = functools.cache(msgspec.json.Decoder)


class ControlPlaneError(SetupError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None means that there was no usable reply.

    @property
    def is_transient(self) -> bool:
        return self.status is None or self.status in (408, 429) or self.status >= 500


@dataclass(frozen=True)
class ControlPlaneConfig:
    """This holds a control plane's addresses and key, and the advice to give if either is wrong.

    The advice is for Vast, unless other advice is given.
    """

    autoscaler_url: str
    console_url: str
    key: str = field(repr=False)
    if_unreachable: str = "check this machine's network"
    if_key_refused: str = "set VAST_API_KEY to your account's key"
    trust: RouterTrust = field(default_factory=RouterTrust)


class Endpoint(msgspec.Struct):
    id: int
    endpoint_name: str
    api_key: str  # the endpoint's own, which /route/ takes


class _Endpoints(msgspec.Struct):
    results: list[Endpoint]


class _Refusal(msgspec.Struct):
    msg: str


class ControlPlaneClient:
    """Use it in an `async with` block, which closes its connections."""

    def __init__(self, config: ControlPlaneConfig, timeout_s: float | None = None) -> None:
        """`timeout_s` is for the other calls that are made through `session`."""
        self.config = config
        self.session = aiohttp.ClientSession(
            connector=control_plane_connector(config.trust),
            timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=10),
            headers={"Content-Type": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._worker_tls: ssl.SSLContext | None = None
        self._worker_tls_lock = asyncio.Lock()

    async def __aenter__(self) -> "ControlPlaneClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def call(
        self, method: str, url: str, shape: type[T], body: object = None, key: str = ""
    ) -> T:
        """Make one call, with `key` or else the account's. Raise ControlPlaneError if it fails."""
        content = await self._fetch(method, url, body, key or self.config.key)
        try:
            return cast(T, _decoder(shape).decode(content))
        except ValueError as error:
            # The message leaves out the body, which may hold keys.
            message = f"{url} does not answer as a control plane does: {error}"
            raise ControlPlaneError(message) from None

    async def endpoint_named(self, name: str) -> Endpoint:
        url = f"{self.config.console_url}/api/v0/endptjobs/?client_id=me"
        endpoints = (await self.call("GET", url, _Endpoints)).results
        for endpoint in endpoints:
            if endpoint.endpoint_name == name:
                return endpoint
        names = ", ".join(sorted(endpoint.endpoint_name for endpoint in endpoints)) or "none"
        raise ControlPlaneError(f"there is no endpoint named {name!r}; there are: {names}", 404)

    async def route(self, endpoint: Endpoint, query: dict[str, Any]) -> dict[str, Any]:
        """Ask /route/ once. The answer is a ticket if it has a `url`."""
        url, key = f"{self.config.autoscaler_url}/route/", endpoint.api_key
        return await self.call("POST", url, dict[str, Any], query | {"api_key": key}, key)

    async def worker_tls(self) -> ssl.SSLContext:
        """Return a context that trusts the root of the control plane's workers."""
        async with self._worker_tls_lock:
            if self._worker_tls is None:
                url = f"{self.config.console_url}/static/jvastai_root.cer"
                root = await self._fetch("GET", url, None, self.config.key)
                context = ssl.create_default_context()
                # Vast's root certificate lacks keyCertSign.
                context.verify_flags &= ~ssl.VERIFY_X509_STRICT
                try:
                    context.load_verify_locations(cadata=root.decode("ascii"))
                except (ssl.SSLError, ValueError):
                    raise ControlPlaneError(f"{url} is not a PEM certificate") from None
                self._worker_tls = context
            return self._worker_tls

    async def _fetch(self, method: str, url: str, body: object, key: str) -> bytes:
        try:
            async with self.session.request(
                method,
                cached_url(url),
                data=None if body is None else msgspec.json.encode(body),
                headers={"Authorization": f"Bearer {key}"},
                timeout=_CALL_TIMEOUT,
                allow_redirects=False,  # a body may hold a key
            ) as reply:
                content = await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ControlPlaneError(
                f"no answer from {URL(url).origin()}: {describe_error(error)}; "
                f"{self.config.if_unreachable}"
            ) from None
        if reply.status == 200:
            return content
        message = error_excerpt(content.replace(key.encode(), b"<key>"))
        if reply.status in (401, 403):
            message = f"the API key is wrong; {self.config.if_key_refused}"
        raise ControlPlaneError(
            f"{URL(url).origin()} answered {reply.status}: {message}", reply.status
        )


def describe_error(error: Exception) -> str:
    if type(error) is aiohttp.ClientConnectorError and error.errno:
        return os.strerror(error.errno)  # aiohttp's own text repeats the address.
    return describe_failure(error)


def error_excerpt(body: bytes) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        # Vast's console explains in `msg`, and has only a code in `error`.
        return msgspec.json.decode(body, type=_Refusal).msg[:300]
    return error_text(body)[0][:300]
