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
            f"{context.path} begins with an authority's certificate, not with the router's own; "
            "an authority belongs in SSL_CERT_FILE",
        )


class _PinnedObject(ssl.SSLObject):
    def do_handshake(self) -> None:
        super().do_handshake()
        _check_pin(self)


class _PinnedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        _check_pin(self)


class _PinnedContext(ssl.SSLContext):
    """This client's context trusts only the certificates that one file has begun with.

    Earlier ones stay trusted, because the router keeps its old one until it has the new key too.
    """

    sslobject_class = _PinnedObject
    sslsocket_class = _PinnedSocket
    path: Path
    pinned: set[bytes]  # in DER format

    def trust_file(self) -> None:
        try:
            first = _PEM_CERTIFICATE.search(self.path.read_bytes())
            der = ssl.PEM_cert_to_DER_cert(first[0].decode() if first else "")
            self.load_verify_locations(cadata=der)
            self.pinned.add(der)
        except (ssl.SSLError, ValueError):
            raise SetupError(f"the router's certificate {self.path} is not in PEM format") from None
        except OSError as error:
            raise SetupError(
                f"cannot read the router's certificate {self.path}: {error.strerror}"
            ) from None

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        with contextlib.suppress(SetupError):  # The file may be in the middle of its renewal.
            self.trust_file()
        return super().wrap_bio(*arguments, **options)


@functools.cache
def pinned_to(certificate: Path | None) -> ssl.SSLContext | None:
    """Return the context for calling a router that serves the certificate in this file.

    Without a file, return None, and the caller verifies the router as it would any server.
    """
    if certificate is None:
        return None
    context = _PinnedContext(ssl.PROTOCOL_TLS_CLIENT)
    context.path, context.pinned = certificate, set()
    # Only a server that presents this very certificate passes, so its name does not matter.
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.trust_file()
    return context
