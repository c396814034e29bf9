"""The router's settings."""

from pathlib import Path
from typing import Annotated

from workergate.settings import variables as var
from workergate.settings.service import LOOPBACK, ServiceSettings
from workergate.vast.addresses import VAST_CONSOLE, VAST_CONTROL_PLANE


class RouterSettings(ServiceSettings, frozen=True, kw_only=True):
    router_host: Annotated[str, var.host] = LOOPBACK
    router_port: Annotated[int, var.port]
    router_url: Annotated[str, var.url]
    router_api_key: Annotated[str, var.secret] = ""
    router_keys_file: Annotated[Path | None, var.path] = None
    router_teams_file: Annotated[Path | None, var.path] = None
    router_cors_origins: Annotated[tuple[str, ...], var.commas(var.origin)] = ()
    router_models: Annotated[tuple[str, ...], var.commas(str)] = ()
    router_open_signing: Annotated[bool, var.flag] = False
    gateway_retry_seconds: Annotated[float, var.not_negative] = 30
    redis_url: Annotated[str, var.redis_url] = ""  # empty: the router starts a server of its own
    # The engine inherits any AWS_ variables, but not these two.
    job_storage_access_key: Annotated[str, var.secret] = ""
    job_storage_secret_key: Annotated[str, var.secret] = ""
    fleet_name: Annotated[str, var.name] = ""  # empty: `settings/keys.py` makes one
    max_jobs: Annotated[int, var.whole(0)] = 200_000
    job_storage: Annotated[str, var.job_storage] = ""  # empty: in STATE_DIR
    vast_api_key: Annotated[str, var.secret] = ""
    vast_endpoints: Annotated[tuple[tuple[str, str], ...], var.endpoints] = ()  # model, endpoint
    vast_console_url: Annotated[str, var.url] = VAST_CONSOLE
    vast_autoscaler_url: Annotated[str, var.url] = VAST_CONTROL_PLANE
