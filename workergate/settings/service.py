"""The settings that a worker and a router both have."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from workergate import __version__
from workergate.runtime.trust import RouterTrust
from workergate.settings import variables as var
from workergate.settings.http import HttpLimits
from workergate.settings.redaction import HIDDEN, is_secret

LOOPBACK = "127.0.0.1"


class ServiceSettings(HttpLimits, frozen=True, kw_only=True):
    model_name: Annotated[str, str] = ""
    deployed_version: Annotated[str, str] = ""
    master_token: Annotated[str, var.secret] = ""
    state_dir: Annotated[Path, var.path]
    drain_seconds: Annotated[float, var.positive]
    handover_seconds: Annotated[float, var.not_negative] = 0
    proxy_silence_seconds: Annotated[float, var.positive] = 10
    log_level: Annotated[str, var.log_level] = "info"
    log_format: Annotated[str, var.choice("text", "json")] = "text"
    tls_cert_file: Annotated[Path | None, var.path] = None
    tls_key_file: Annotated[Path | None, var.path] = None
    # `router_trust` joins these three.
    router_cert_file: Annotated[Path | None, var.path] = None
    router_ca_file: Annotated[Path | None, var.path] = None
    router_server_name: Annotated[str, var.host] = ""

    # A worker and a router each have jobs of their own.
    max_jobs: Annotated[int, var.whole(0)] = 20_000
    job_storage_mb: Annotated[float, var.positive] = 5000
    job_keep_seconds: Annotated[float, var.positive] = 3600
    job_allowed_hosts: Annotated[tuple[str, ...], var.commas(var.host)] = ()

    # The router acts on these two, and a worker's hooks may read them.
    target_utilisation: Annotated[float, var.share] = 0.7
    stream_ping_seconds: Annotated[float, var.not_negative] = 0

    warnings: tuple[str, ...] = ()  # about variables that were ignored

    @property
    def router_trust(self) -> RouterTrust:
        return RouterTrust(self.router_cert_file, self.router_ca_file, self.router_server_name)

    @property
    def version(self) -> str:
        """Return the words in which the status and the log name what is running."""
        return ", ".join(filter(None, (f"workergate {__version__}", self.deployed_version)))

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        fields = msgspec.structs.asdict(self).items()
        return [(name, HIDDEN if value and is_secret(name) else value) for name, value in fields]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__rich_repr__())
        return f"{type(self).__name__}({fields})"
