"""These functions load a certificate and its key from files."""

import ssl
from pathlib import Path

from workergate.errors import SetupError
from workergate.settings import Settings


def load_certificate(certificate: Path, key: Path | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key, password="")  # never prompt for a password
    return context


def given_certificate(settings: Settings) -> ssl.SSLContext | None:
    """Load the user's own certificate. Return None unless TLS is on and TLS_CERT_FILE is set."""
    if not (settings.use_ssl and settings.tls_cert_file):
        return None
    try:
        return load_certificate(settings.tls_cert_file, settings.tls_key_file)
    except OSError as error:
        raise SetupError(
            f"TLS_CERT_FILE ({settings.tls_cert_file}) and TLS_KEY_FILE "
            f"({settings.tls_key_file}) are not a PEM certificate and its key: {error}"
        ) from None
