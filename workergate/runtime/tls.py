"""This module loads the user's certificate, for the services that serve it and for their callers.

Both sides look at the files again for each new connection, so a renewal needs no restart.
"""

import contextlib
import functools
import logging
import re
import ssl
from pathlib import Path
from typing import Any

from workergate.errors import SetupError
from workergate.runtime.trust import RouterTrust

log = logging.getLogger(__name__)

_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")


def load_certificate(certificate: Path, key: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key, password="")  # never prompt for a password
    return context


class CertificateFiles:
    """This holds the server's context for TLS_CERT_FILE and TLS_KEY_FILE."""

    def __init__(self, certificate: Path, key: Path | None) -> None:
        self._certificate, self._key = certificate, key
        self._seen = self._read()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """Return the context of the last files that loaded."""
        before, self._seen = self._seen, self._read()
        if self._seen != before:
            try:
                self._context = self._load()
                log.info("using the new certificate in %s", self._certificate)
            except SetupError as error:  # Only one of the two files may have been replaced so far.
                log.warning("%s; keeping the certificate in use", error)
        return self._context

    def _read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in (self._certificate, self._key) if path]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        try:
            return load_certificate(self._certificate, self._key)
        except OSError as error:
            raise SetupError(
                f"TLS_CERT_FILE ({self._certificate}) and TLS_KEY_FILE "
                f"({self._key}) are not a PEM certificate and its key: {error}"
            ) from None


def _check_pin(connection: ssl.SSLObject | ssl.SSLSocket) -> None:
    """Refuse a certificate that a pinned one has merely signed, which OpenSSL lets pass."""
    context = connection.context
    assert isinstance(context, _PinnedContext)
    if connection.getpeercert(binary_form=True) not in context.pinned:
        raise ssl.SSLCertVerificationError(
            ssl.SSL_ERROR_SSL,
            f"{context.file} begins with an authority's certificate, not with the router's own; "
            "an authority belongs in ROUTER_CA_FILE",
        )


class _PinnedObject(ssl.SSLObject):
    def do_handshake(self) -> None:
        super().do_handshake()
        _check_pin(self)


class _PinnedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        _check_pin(self)


class _RouterContext(ssl.SSLContext):
    """This client's context trusts the certificates that its file holds, or has held.

    Earlier ones stay trusted, because the router may get its new files later than we do.
    """

    file: Path | None
    server_name: str
    _pem: bytes | None = None

    def trust_file(self) -> None:
        try:
            if self.file and (pem := self.file.read_bytes()) != self._pem:
                found = _PEM_CERTIFICATE.findall(pem)
                self.trust([ssl.PEM_cert_to_DER_cert(each.decode()) for each in found])
                self._pem = pem
        except (ssl.SSLError, ValueError):
            raise SetupError(f"{self.file} holds no certificate in PEM format") from None
        except OSError as error:
            raise SetupError(
                f"cannot read {self.file} to verify the router: {error.strerror}"
            ) from None

    def trust(self, certificates: list[bytes]) -> None:
        """Trust these certificates in DER format. Raise ValueError if there are none."""
        self.load_verify_locations(cadata=b"".join(certificates))

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return super().wrap_bio(*arguments, **self._for_new_connection(options))

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return super().wrap_socket(*arguments, **self._for_new_connection(options))

    def _for_new_connection(self, options: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(SetupError):  # The file may be in the middle of its renewal.
            self.trust_file()
        return options | {"server_hostname": self.server_name} if self.server_name else options


class _PinnedContext(_RouterContext):
    """This context trusts only the certificates that its file has begun with."""

    sslobject_class = _PinnedObject
    sslsocket_class = _PinnedSocket
    pinned: frozenset[bytes] = frozenset()

    def trust(self, certificates: list[bytes]) -> None:
        super().trust(certificates[:1])
        self.pinned |= {certificates[0]}


@functools.cache
def router_context(trust: RouterTrust) -> ssl.SSLContext | None:
    """Return the context for calling the router, or None to verify it as any other server."""
    if not any(trust):
        return None
    context = (_PinnedContext if trust.certificate else _RouterContext)(ssl.PROTOCOL_TLS_CLIENT)
    context.file, context.server_name = trust.certificate or trust.authorities, trust.server_name
    # Only a server that presents the pinned certificate passes, so its name does not matter.
    context.check_hostname = not trust.certificate
    if context.file:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # The file need not hold a root.
        context.trust_file()
    else:
        context.load_default_certs()
    return context
