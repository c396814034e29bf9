"""A ticket's signature is RSA PKCS#1 v1.5 over SHA-256, in base64."""

import base64

import Crypto.IO.PEM  # noqa: F401 - RSA would import it at the first key, in a running event loop.
from Crypto.Hash import SHA256
from Crypto.PublicKey import RSA
from Crypto.PublicKey.RSA import RsaKey
from Crypto.Signature import pkcs1_15

__all__ = ["RsaKey", "new_private_pem", "parse_key", "sign", "verifies"]


def new_private_pem() -> str:
    return RSA.generate(2048).export_key(pkcs=8).decode()


def parse_key(pem: bytes) -> RsaKey | None:
    """Parse a public or a private key. Return None if the text is neither."""
    try:
        return RSA.import_key(pem.strip())
    except (ValueError, IndexError, TypeError):
        return None


def sign(key: RsaKey, message: bytes) -> str:
    return base64.b64encode(pkcs1_15.new(key).sign(SHA256.new(message))).decode()


def verifies(key: RsaKey, message: bytes, signature: bytes) -> bool:
    try:
        pkcs1_15.new(key).verify(SHA256.new(message), base64.b64decode(signature))
    except ValueError:
        return False
    return True
