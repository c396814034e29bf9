"""Others know this router by its one endpoint, and by the token that workers join with."""

from msgspec.structs import replace

from workergate.settings import Settings
from workergate.settings.keys import master_token

ENDPOINT_NAME = "local"
ENDPOINT_ID = 1


def router_master_token(settings: Settings) -> str:
    """Return the token. It is never empty, even beside a worker that has REPORT_ADDR."""
    return master_token(replace(settings, bundled_router=True))
