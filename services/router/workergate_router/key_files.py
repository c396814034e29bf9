"""Private keys that are made once and kept in STATE_DIR."""

from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from workergate.errors import SetupError
from workergate.keys import kept_secret


def private_pem(key: PrivateKeyTypes) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


def damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is damaged; delete it to have a new one made")


def kept_key(path: Path, make: Callable[[], str]) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(kept_secret(path, make).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise damaged(path) from None
