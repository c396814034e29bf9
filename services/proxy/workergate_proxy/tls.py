"""The proxy's certificate: the user's, or one that the control plane signs at each start."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from pathlib import Path

import aiohttp

from workergate.files import replace_file
from workergate.http_client import describe_failure, read_at_most
from workergate.keys import master_token
from workergate.settings import VAST_CONSOLE, Settings
from workergate.tls_files import given_certificate, load_certificate

log = logging.getLogger(__name__)

# The first pause is short because the bundled router may still be starting.
_PAUSES_S = (0.5, 2, 4, 8, 16)
_MAX_CERTIFICATE_BYTES = 65_536


class _NotSignedError(Exception):
    pass


async def server_context(settings: Settings, report_error: Callable[[str], None]) -> ssl.SSLContext:
    """Keeps trying, and reports an error once the first few attempts have failed."""
    if context := given_certificate(settings):
        return context

    from workergate_proxy.csr import new_key_and_request  # x509 is large, and needed only here

    kept = settings.state_dir / f"tls-{settings.container_id}-{settings.public_ipaddr}.pem"
    key, request = new_key_and_request(settings)
    pauses = iter(_PAUSES_S)
    while True:
        try:
            return _keep(kept, key + await _sign(settings, request))
        except _NotSignedError as error:
            problem = f"{settings.sign_cert_url}/ did not sign the certificate: {error}"
        pause_s = next(pauses, None)
        if pause_s != _PAUSES_S[0] and kept.exists():
            log.warning("%s; using the one from the last start", problem)
            return load_certificate(kept)
        if pause_s is None:
            report_error(problem)
        await asyncio.sleep(pause_s or _PAUSES_S[-1])


async def _sign(settings: Settings, request: bytes) -> bytes:
    headers = {"Content-Type": "application/octet-stream"}
    if not settings.sign_cert_url.startswith(f"{VAST_CONSOLE}/"):
        headers["Authorization"] = f"Bearer {master_token(settings)}"
    url = f"{settings.sign_cert_url}/?instance_id={settings.container_id}"
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(15)) as http,
            http.post(url, data=request, headers=headers, raise_for_status=True) as reply,
        ):
            return await read_at_most(reply, _MAX_CERTIFICATE_BYTES)
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise _NotSignedError(describe_failure(error)) from None


def _keep(path: Path, key_and_certificate: bytes) -> ssl.SSLContext:
    """The kept file is replaced only by one that loads."""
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
