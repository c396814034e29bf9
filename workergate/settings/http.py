"""The limits that the proxy and the router each put on their HTTP clients."""

from typing import Annotated

import msgspec

from workergate.settings import variables as var

MB = 1_000_000


class HttpLimits(msgspec.Struct, frozen=True, kw_only=True):
    max_body_mb: Annotated[float, var.positive] = 100
    max_buffered_mb: Annotated[float, var.positive] = 512
    max_unverified_mb: Annotated[float, var.positive] = 256
    max_connections: Annotated[int, var.whole(1)] = 4096
    header_seconds: Annotated[float, var.positive] = 10
    idle_seconds: Annotated[float, var.positive] = 75
    body_seconds: Annotated[float, var.positive] = 60
    send_seconds: Annotated[float, var.positive] = 60
