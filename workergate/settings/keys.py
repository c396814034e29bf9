"""Secrets that are made once and kept in STATE_DIR, where the bundled router finds them too."""

import contextlib
import hmac
import secrets
from collections.abc import Callable
from pathlib import Path

from workergate.errors import SetupError
from workergate.runtime.files import create_private_file, read_user_text
from workergate.settings import Settings

STATUS_KEY_FILE = "status-key"


def kept_secret(path: Path, make: Callable[[], str] = lambda: secrets.token_hex(24)) -> str:
    """The secret in `path`. Services that race to make it all end up with the same one."""
    try:
        if not path.exists():
            with contextlib.suppress(FileExistsError):
                create_private_file(path, make().encode())
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; check STATE_DIR") from None
    secret = read_user_text(path).strip()
    if not secret:
        raise SetupError(f"{path} is empty; delete it to have a new one made")
    return secret


def damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is damaged; delete it to have a new one made")


def router_api_key(settings: Settings) -> str:
    return settings.router_api_key or kept_secret(settings.state_dir / "router-api-key")


def master_token(settings: Settings) -> str:
    """What workers send as `mtoken`. Only the bundled router gets a generated one."""
    if settings.master_token or not settings.bundled_router:
        return settings.master_token
    return kept_secret(settings.state_dir / "master-token")


def status_key_of(token: str) -> str:
    """Return the status port's key for a master token. It opens nothing else."""
    return hmac.new(token.encode(errors="surrogateescape"), b"status", "sha256").hexdigest()[:32]
