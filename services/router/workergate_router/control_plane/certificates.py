"""The router's certificate authority is kept in STATE_DIR, and signs for the workers."""

import datetime
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from workergate.http.errors import HttpError
from workergate.runtime.x509 import host_name, key_usage, private_pem
from workergate.settings.keys import damaged, kept_secret

_ROOT_DAYS = 20 * 365
_WORKER_DAYS = 825  # the most that Apple's clients accept; a worker gets a new one at each start
_PEM = serialization.Encoding.PEM
_UNREADABLE = (
    ValueError,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


class SigningRequest:
    """Only two things are taken from a CSR: its key, and the hosts that it asks for."""

    def __init__(self, pem: bytes) -> None:
        try:
            csr = x509.load_pem_x509_csr(pem)
            self.public_key = csr.public_key()
            self.hosts = {
                str(name.value)
                for extension in csr.extensions
                if isinstance(extension.value, x509.SubjectAlternativeName)
                for name in extension.value
                if isinstance(name, x509.IPAddress | x509.DNSName)
            }
            signed = csr.is_signature_valid
        except _UNREADABLE:
            raise HttpError(400, "the body is not a certificate request in PEM form") from None
        if not signed:
            raise HttpError(400, "the certificate request is not signed by its own key")
        if not all(host.isascii() for host in self.hosts):
            raise HttpError(400, "a host name in the request is not ASCII; use its xn-- form")


class Authority:
    def __init__(self, state_dir: Path) -> None:
        # One file, so that no crash can leave a key beside another key's certificate.
        path = state_dir / "router-authority.pem"
        pem = kept_secret(path, _new_authority).encode()
        try:
            key = serialization.load_pem_private_key(pem, password=None)
            self._root = x509.load_pem_x509_certificate(pem)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise damaged(path) from None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise damaged(path)
        self._key = key
        self.root_pem = self._root.public_bytes(_PEM)

    read_request = SigningRequest

    def certify(
        self, public_key: CertificatePublicKeyTypes, instance_id: int, hosts: Iterable[str]
    ) -> bytes:
        """Return a server certificate for `hosts`, as PEM. It can sign nothing itself."""
        subject = _name(f"workergate worker {instance_id}")
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            _draft(subject, self._root.subject, public_key, _WORKER_DAYS)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.SubjectAlternativeName(map(host_name, sorted(hosts))), critical=False
            )
            .add_extension(issuer_id, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _draft(
    subject: x509.Name, issuer: x509.Name, public_key: CertificatePublicKeyTypes, days: int
) -> x509.CertificateBuilder:
    # From yesterday, for clients whose clock is behind.
    start = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(days=1)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _new_authority() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("workergate router")
    root = (
        _draft(name, name, key.public_key(), _ROOT_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(key_usage("key_cert_sign", "crl_sign"), critical=True)
        .sign(key, hashes.SHA256())
    )
    return (private_pem(key) + root.public_bytes(_PEM)).decode()
