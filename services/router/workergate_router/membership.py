"""The token that workers must show to this router."""

from msgspec.structs import replace

from workergate.keys import master_token
from workergate.settings import Settings


def router_master_token(settings: Settings) -> str:
    """Never empty, even if the router shares its environment with a worker that has REPORT_ADDR."""
    return master_token(replace(settings, bundled_router=True))
