"""This module maps each value of `--instance` to its control plane."""

import dataclasses
from collections.abc import Mapping

from workergate.settings import read_router_settings
from workergate.vast.client import ControlPlaneConfig
from workergate_cli.clients.tickets import local_control_plane, vast_control_plane

_AUTOSCALER_AND_CONSOLE = {
    "alpha": ("https://run-alpha.vast.ai", "https://alpha.vast.ai"),
    "candidate": ("https://run-candidate.vast.ai", "https://candidate.vast.ai"),
}


def control_plane_for(instance: str, environ: Mapping[str, str]) -> ControlPlaneConfig:
    """Return an instance's control plane.

    Vast never gets the router's key, nor the router Vast's.
    """
    settings = read_router_settings(environ)
    if instance == "local":
        return local_control_plane(settings)
    if instance == "prod":
        return vast_control_plane(settings)
    autoscaler, console = _AUTOSCALER_AND_CONSOLE[instance]
    return dataclasses.replace(
        vast_control_plane(settings), autoscaler_url=autoscaler, console_url=console
    )
