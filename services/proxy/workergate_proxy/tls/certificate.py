"""This module obtains the proxy's certificate, and reloads or renews it while the proxy runs."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import aiohttp
from cryptography import x509

from workergate.runtime.files import replace_file
from workergate.runtime.http_client import describe_failure, read_at_most
from workergate.runtime.tls import CertificateFiles, load_certificate, router_context
from workergate.settings import Settings
from workergate.settings.keys import master_token
from workergate.vast.addresses import VAST_CONSOLE
from workergate_proxy.tls.csr import new_key_and_request

log = logging.getLogger(__name__)

# The first pause is short because the bundled router may still be starting.
_RETRY_DELAYS_S = (0.5, 2, 4, 8, 16)
_CHECK_S = 1
# A certificate is renewed after this share of the validity that it had left when it was loaded.
_RENEW_AFTER = 2 / 3
_MAX_CERTIFICATE_BYTES = 65_536


class _NotSignedError(Exception):
    pass


class Certificate:
    """This holds the TLS context that new connections use.

    `report` is called with each problem, and with an empty string while the certificate is valid.
    """

    context: ssl.SSLContext

    def __init__(self, settings: Settings, report: Callable[[str], None]) -> None:
        self._settings = settings
        self._report = report
        name = f"tls-{settings.container_id}-{settings.public_ipaddr}.pem"
        self._path = settings.tls_cert_file or settings.state_dir / name
        self._expires_at = self._renew_at = 0.0
        given = settings.tls_cert_file
        self._files = CertificateFiles(given, settings.tls_key_file) if given else None

    async def obtain(self) -> None:
        """Retry until there is a certificate. Report a problem once the first tries have failed."""
        if self._files:
            self._use(self._files.context())
            return
        pauses = iter(_RETRY_DELAYS_S)
        while problem := await self._request_certificate():
            pause_s = next(pauses, None)
            if pause_s != _RETRY_DELAYS_S[0] and self._use_stored_certificate():
                log.warning("%s; using the one from the last start", problem)
                return
            if pause_s is None:
                self._report(problem)
            await asyncio.sleep(pause_s or _RETRY_DELAYS_S[-1])

    async def keep_fresh(self) -> NoReturn:
        """Reload the user's files when they change, or renew a signed certificate in time."""
        while True:
            if time.time() < self._expires_at:
                self._report("")
            else:
                day = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self._expires_at))
                fix = "replace TLS_CERT_FILE" if self._settings.tls_cert_file else "none is signed"
                self._report(f"the certificate {self._path} expired on {day}; {fix}")
            await asyncio.sleep(_CHECK_S)
            if self._files:
                self._follow(self._files)
            elif time.time() > self._renew_at and (problem := await self._request_certificate()):
                log.warning("%s", problem)
                self._renew_at = time.time() + _RETRY_DELAYS_S[-1]

    def _use(self, context: ssl.SSLContext) -> None:
        leaf = x509.load_pem_x509_certificates(self._path.read_bytes())[0]
        self.context, self._expires_at = context, leaf.not_valid_after_utc.timestamp()
        self._renew_at = time.time() + max(
            _RENEW_AFTER * (self._expires_at - time.time()), _CHECK_S
        )

    def _use_stored_certificate(self) -> bool:
        try:
            self._use(load_certificate(self._path))
        except (OSError, ValueError):
            return False
        return True

    def _follow(self, files: CertificateFiles) -> None:
        if (context := files.context()) is not self.context:
            with contextlib.suppress(OSError, ValueError):  # The file may be changing again.
                self._use(context)

    async def _request_certificate(self) -> str:
        """Have a new certificate signed, and use it. Return an error message, or ""."""
        key, request = await asyncio.to_thread(new_key_and_request, self._settings)
        try:
            self._use(_store_certificate(self._path, key + await _sign(self._settings, request)))
        except _NotSignedError as error:
            return f"{self._settings.sign_cert_url}/ did not sign the certificate: {error}"
        return ""


async def _sign(settings: Settings, request: bytes) -> bytes:
    headers = {"Content-Type": "application/octet-stream"}
    if not settings.sign_cert_url.startswith(f"{VAST_CONSOLE}/"):
        headers["Authorization"] = f"Bearer {master_token(settings)}"
    url = f"{settings.sign_cert_url}/?instance_id={settings.container_id}"
    signer_is_router = url.startswith(f"{settings.report_addr[0]}/")
    tls = (signer_is_router and router_context(settings.router_trust)) or True
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(15)) as http,
            http.post(url, data=request, headers=headers, ssl=tls, raise_for_status=True) as reply,
        ):
            return await read_at_most(reply, _MAX_CERTIFICATE_BYTES)
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise _NotSignedError(describe_failure(error)) from None


def _store_certificate(path: Path, key_and_certificate: bytes) -> ssl.SSLContext:
    """Store and load a new certificate. The old file is replaced only if the new one loads."""
    trial = path.with_suffix(".new")
    try:
        replace_file(trial, key_and_certificate, mode=0o600)
        context = load_certificate(trial)
        trial.replace(path)
    except ssl.SSLError:
        trial.unlink()
        raise _NotSignedError("the answer is not a certificate for our key") from None
    except OSError as error:
        raise _NotSignedError(f"cannot write {path}: {error.strerror}") from None
    return context
