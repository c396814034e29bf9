"""The settings hold this value. It is apart from `tls.py`, so that they need not import `ssl`."""

from pathlib import Path
from typing import NamedTuple


class RouterTrust(NamedTuple):
    """This says how a caller verifies the router. By default, it does so as for any server."""

    certificate: Path | None = None  # Only this very certificate passes, whatever its name.
    authorities: Path | None = None  # These take the place of the system's authorities.
    server_name: str = ""  # The certificate must have this name, in place of the URL's host.
