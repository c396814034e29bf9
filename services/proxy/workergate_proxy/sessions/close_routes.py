"""Which path on the engine a session may have called when it ends. Pure.

The call carries the engine's key, so a ticket must not open whatever path a client names.
"""

import re
from urllib.parse import urlsplit

from workergate.profiles.schema import Profile

_THIS_MACHINE = ("127.0.0.1", "localhost", "::1", "0.0.0.0")


def is_elsewhere(on_close_route: str, profile: Profile) -> bool:
    """Whether it is a URL, and not the engine's. Raises ValueError."""
    given, engine = urlsplit(on_close_route), urlsplit(profile.engine_url or "")
    is_engines = given.hostname in (engine.hostname, *_THIS_MACHINE) and given.port == engine.port
    return bool(given.scheme or given.netloc) and not is_engines


def close_path(on_close_route: str, profile: Profile) -> str:
    """From a path, with or without its slash, or the engine's URL. Raises ValueError."""
    advice = ValueError("expected a path on the engine, such as /release")
    # It goes into a request line, so it has no spaces or line ends.
    if not re.fullmatch(r"[!-~]+", on_close_route):
        raise advice
    given, engine = urlsplit(on_close_route), urlsplit(profile.engine_url or "")
    path = f"/{given.path.removeprefix('/')}"
    if given.scheme or given.netloc:
        if is_elsewhere(on_close_route, profile):
            raise advice
        path = path.removeprefix(engine.path)
    allowed = profile.on_close_routes
    if allowed is not None and path not in allowed:
        raise ValueError(
            f"the profile {profile.name} allows {', '.join(allowed) or 'no path'}; "
            "list others in the `on_close_routes` of a profile of your own"
        )
    if not path.startswith("/"):
        raise advice
    return f"{path}?{given.query}" if given.query else path
