"""These rules say which path on the engine a session may have called when it ends.

The call carries the engine's key, so a ticket must not open whatever path a client names.
"""

import re
from urllib.parse import urlsplit

from workergate.profiles.schema import Profile

_THIS_MACHINE = ("127.0.0.1", "localhost", "::1", "0.0.0.0")


def is_elsewhere(on_close_route: str, profile: Profile) -> bool:
    """Return whether the route is the URL of another server. A bad URL raises ValueError."""
    given, engine = urlsplit(on_close_route), urlsplit(profile.engine_url or "")
    is_engines = given.hostname in (engine.hostname, *_THIS_MACHINE) and given.port == engine.port
    return bool(given.scheme or given.netloc) and not is_engines


def close_path(on_close_route: str, profile: Profile) -> str:
    """Return the path to call, given a path or the engine's URL. Raise ValueError if refused."""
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
    if profile.engine_url and path not in allowed:
        raise ValueError(
            f"the profile {profile.name} allows {', '.join(allowed) or 'no path'}; "
            "list others in ON_CLOSE_ROUTES, or in the `on_close_routes` of your own profile"
        )
    if not path.startswith("/"):
        raise advice
    return f"{path}?{given.query}" if given.query else path
