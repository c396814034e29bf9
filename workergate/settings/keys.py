"""Secrets that are made once and kept in STATE_DIR, where the bundled router finds them too."""

import contextlib
import hmac
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from workergate.errors import SetupError
from workergate.runtime.files import create_private_file, read_user_text
from workergate.settings import RouterSettings, Settings

STATUS_KEY_FILE = "status-key"
_ROUTER_KEY_FILE = "router-api-key"


def kept_secret(path: Path, make: Callable[[], str] = lambda: secrets.token_hex(24)) -> str:
    """Return the secret in `path`. Services that race to make it all end up with the same one."""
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


def router_api_key(settings: RouterSettings) -> str:
    return settings.router_api_key or kept_secret(settings.state_dir / _ROUTER_KEY_FILE)


def existing_router_api_key(settings: RouterSettings) -> str:
    """Return the router's key without making one, or "" if there is none yet."""
    is_kept = os.path.exists(settings.state_dir / _ROUTER_KEY_FILE)  # noqa: PTH110 - never raises
    return router_api_key(settings) if is_kept else settings.router_api_key


def router_keys_path(settings: RouterSettings) -> Path:
    return settings.router_keys_file or settings.state_dir / "router-keys"


def router_master_token(settings: RouterSettings) -> str:
    """Return the token that workers join the router with."""
    return settings.master_token or kept_secret(settings.state_dir / "master-token")


def fleet_name(settings: RouterSettings) -> str:
    """Return the name under which this router's fleet keeps its state in Redis.

    The routers of one fleet have one master token, so the name is made from that. It is then kept,
    so that a new token does not orphan the teams' usage.
    """
    digest = hmac.new(router_master_token(settings).encode(), b"fleet", "sha256").hexdigest()
    return settings.fleet_name or kept_secret(
        settings.state_dir / "fleet-name", lambda: digest[:16]
    )


def master_token(settings: Settings) -> str:
    """Return the token that the worker sends as `mtoken`. It may be empty."""
    router = settings.bundled_router
    return router_master_token(router) if router else settings.master_token


def status_key_of(token: str) -> str:
    """Return the status port's key for a master token. It opens nothing else."""
    return hmac.new(token.encode(errors="surrogateescape"), b"status", "sha256").hexdigest()[:32]
