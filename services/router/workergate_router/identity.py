"""What names this router to others: its one endpoint, and the token that workers join with."""

from msgspec.structs import replace

from workergate.settings import Settings
from workergate.settings.keys import master_token

ENDPOINT_NAME = "local"
ENDPOINT_ID = 1


def router_master_token(settings: Settings) -> str:
    """Never empty, even if the router shares its environment with a worker that has REPORT_ADDR."""
    return master_token(replace(settings, bundled_router=True))
