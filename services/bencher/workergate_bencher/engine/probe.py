"""These blocking calls ask the engine whether it is healthy, and which models it serves."""

import contextlib
import enum
import socket
from urllib.parse import urlsplit

from msgspec import Struct

from workergate.profiles.schema import Profile
from workergate.runtime.blocking_http import get, no_answer
from workergate.settings import Settings
from workergate_bencher.engine.models import ListedModel, parse_listing


class ProbeStatus(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    REFUSED = enum.auto()  # Nothing listens on the port, so any engine that ran before is gone.


class Probe(Struct, frozen=True):
    status: ProbeStatus
    detail: str = ""  # why it did not pass
    timed_out: bool = False


def probe_engine(profile: Profile, settings: Settings, timeout_s: float) -> Probe:
    """Ask the health route. Without one, an engine passes if its port is open."""
    url = profile.health_url or profile.engine_url
    if url is None:
        return Probe(ProbeStatus.PASSED)
    parts = urlsplit(url)
    try:
        if profile.health_url is None:
            port = parts.port or (443 if parts.scheme == "https" else 80)
            socket.create_connection((parts.hostname, port), timeout_s).close()
            return Probe(ProbeStatus.PASSED)
        on_engine = parts.netloc == urlsplit(profile.engine_url or "").netloc
        status, _ = get(url, settings.engine_api_key if on_engine else "", timeout_s)
    except OSError as error:
        refused = isinstance(error, ConnectionRefusedError)
        failure = ProbeStatus.REFUSED if refused else ProbeStatus.FAILED
        return Probe(failure, no_answer(url, error), isinstance(error, TimeoutError))
    if status == 200:
        return Probe(ProbeStatus.PASSED)
    advice = "; check ENGINE_API_KEY" if status in (401, 403) else ""
    return Probe(ProbeStatus.FAILED, f"{url} answers {status}{advice}")


def list_models(profile: Profile, settings: Settings, timeout_s: float) -> list[ListedModel]:
    """Return the models that the engine lists, or an empty list if it cannot be asked."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if profile.models_route:
            url = f"{profile.engine_url}{profile.models_route}"
            return parse_listing(get(url, settings.engine_api_key, timeout_s)[1])
    return []
