"""This module maps each value of `--instance` to its control plane."""

from collections.abc import Mapping

from workergate.errors import SetupError
from workergate.settings import read_router_settings, read_variable
from workergate.settings import variables as var
from workergate.vast.addresses import VAST_CONSOLE, VAST_CONTROL_PLANE
from workergate_cli.clients.tickets import ControlPlaneConfig, local_control_plane

_VAST_AUTOSCALER_AND_CONSOLE = {
    "prod": (VAST_CONTROL_PLANE, VAST_CONSOLE),
    "alpha": ("https://run-alpha.vast.ai", "https://alpha.vast.ai"),
    "candidate": ("https://run-candidate.vast.ai", "https://candidate.vast.ai"),
}


def control_plane_for(instance: str, environ: Mapping[str, str]) -> ControlPlaneConfig:
    """Return an instance's control plane.

    Vast never gets the router's key, nor the router Vast's.
    """
    if instance == "local":
        return local_control_plane(read_router_settings(environ))
    key = read_variable(environ, "VAST_API_KEY", var.secret)
    if not key:
        raise SetupError(f"VAST_API_KEY is not set; --instance {instance} needs your account's key")
    return ControlPlaneConfig(
        *_VAST_AUTOSCALER_AND_CONSOLE[instance],
        key=key,
        if_unreachable="check this machine's network",
        if_key_refused="set VAST_API_KEY to your account's key",
    )
