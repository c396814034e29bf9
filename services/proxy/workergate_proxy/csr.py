"""A new key and a signing request for it, in the form that Vast's signer takes."""

import ipaddress
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from workergate.settings import VAST_CONSOLE, Settings

_SUBJECT = x509.Name.from_rfc4514_string("CN=pyworker.vast.ai,ST=CA,C=US")
_KEY_USAGE = x509.KeyUsage(
    digital_signature=True,
    content_commitment=True,
    key_encipherment=True,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=False,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


def new_key_and_request(settings: Settings) -> tuple[bytes, bytes]:
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    request = (
        x509.CertificateSigningRequestBuilder(_SUBJECT)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=False)
        .add_extension(_KEY_USAGE, critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_name, _hosts(settings))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key_pem, request.public_bytes(pem)


def _hosts(settings: Settings) -> list[str]:
    if settings.sign_cert_url.startswith(f"{VAST_CONSOLE}/"):
        return ["0.0.0.0"]  # Vast puts the instance's address in its place
    inner = urlsplit(settings.worker_inner_url or "").hostname or settings.public_ipaddr
    return sorted({settings.public_ipaddr, inner})


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
