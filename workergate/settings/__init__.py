"""The worker's settings: the fields, their readers, `.env` files and secrets."""

from workergate.settings.fields import LOOPBACK, MB, READERS, REDIS_SOCKET, Settings
from workergate.settings.reading import (
    http_url,
    local_url,
    read_settings,
    read_state_dir,
    read_variable,
)

__all__ = [
    "LOOPBACK",
    "MB",
    "READERS",
    "REDIS_SOCKET",
    "Settings",
    "http_url",
    "local_url",
    "read_settings",
    "read_state_dir",
    "read_variable",
]
