"""Settings, by owner: the worker, the router, and the HTTP limits that both have.

A field's name is its variable's name in lower case, and its annotation carries the function that
reads the variable. `docs/settings.md` explains each one.
"""

from workergate.settings.http import MB, HttpLimits
from workergate.settings.reading import (
    READERS,
    check_socket_path,
    http_url,
    local_url,
    read_router_settings,
    read_settings,
    read_state_dir,
    read_variable,
)
from workergate.settings.router import RouterSettings
from workergate.settings.service import LOOPBACK, ServiceSettings
from workergate.settings.worker import REDIS_SOCKET, Settings

__all__ = [
    "LOOPBACK",
    "MB",
    "READERS",
    "REDIS_SOCKET",
    "HttpLimits",
    "RouterSettings",
    "ServiceSettings",
    "Settings",
    "check_socket_path",
    "http_url",
    "local_url",
    "read_router_settings",
    "read_settings",
    "read_state_dir",
    "read_variable",
]
