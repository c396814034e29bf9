"""Keeping secrets out of text that goes to a log, a report or a client."""

import os
import re
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from workergate.runtime.children import BUCKET_KEYS

if TYPE_CHECKING:
    from workergate.settings import Settings

HIDDEN = "<key>"

_SECRET_NAME = re.compile(r"(_KEY|_TOKEN|_SECRET|PASSWORD|^REDIS_URL|^WORKER_REPO)$")
_SHORTEST_FOREIGN_SECRET = 8  # or `USE_TOKEN=1` would hide every 1


def is_secret(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable.upper()))


def without_secrets(text: str, settings: "Settings") -> str:
    """Hide every known secret in text that the engine or a user's hook has written."""
    password = urlsplit(settings.redis_url).password or ""
    ours = [getattr(settings, name) for name in settings.__struct_fields__ if is_secret(name)]
    router = settings.bundled_router
    for name in ("ROUTER_API_KEY", "VAST_API_KEY", *BUCKET_KEYS):
        ours.append(getattr(router, name.lower()) if router else os.environ.get(name, "").strip())
    others = [
        value
        for name, value in os.environ.items()
        if is_secret(name) and len(value) >= _SHORTEST_FOREIGN_SECRET
    ]
    for secret in sorted({*ours, *others, password, unquote(password)}, key=len, reverse=True):
        if secret and secret in text:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
    return text
