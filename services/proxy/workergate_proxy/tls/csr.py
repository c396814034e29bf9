"""This module makes a new key and a signing request, in the form that Vast's signer takes."""

from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from workergate.runtime.x509 import host_name, key_usage, private_pem
from workergate.settings import Settings
from workergate.vast.addresses import VAST_CONSOLE

_SUBJECT = x509.Name.from_rfc4514_string("CN=pyworker.vast.ai,ST=CA,C=US")
_KEY_USAGE = key_usage("digital_signature", "content_commitment", "key_encipherment")


def new_key_and_request(settings: Settings) -> tuple[bytes, bytes]:
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    request = (
        x509.CertificateSigningRequestBuilder(_SUBJECT)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=False)
        .add_extension(_KEY_USAGE, critical=False)
        .add_extension(
            x509.SubjectAlternativeName(map(host_name, _hosts(settings))), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    return private_pem(key), request.public_bytes(serialization.Encoding.PEM)


def _hosts(settings: Settings) -> list[str]:
    if settings.sign_cert_url.startswith(f"{VAST_CONSOLE}/"):
        return ["0.0.0.0"]  # Vast puts the instance's address in its place
    inner = urlsplit(settings.worker_inner_url or "").hostname or settings.public_ipaddr
    return sorted({settings.public_ipaddr, inner})
