"""CORS lets the web pages of ROUTER_CORS_ORIGINS call the router."""

from collections.abc import Collection

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError

# The star covers the limits' many headers. Browsers take it only without cookies, and we have none.
_EXPOSED = "X-Request-Id, Request-Id, Retry-After, X-Should-Retry, *"
_PREFLIGHT_KEPT_S = "600"


def apply_cors(context: RequestContext, origins: Collection[str]) -> web.Response | None:
    """Add the CORS headers, and return the answer if the request is a preflight."""
    headers = context.request.headers
    origin = headers.get("Origin", "").lower()
    allowed = "*" if "*" in origins else origin if origin in origins else None
    if origins:
        context.own_headers["Vary"] = "Origin"
    if allowed:
        context.own_headers["Access-Control-Allow-Origin"] = allowed
        context.own_headers["Access-Control-Expose-Headers"] = _EXPOSED
    if context.request.method != "OPTIONS" or "Access-Control-Request-Method" not in headers:
        return None
    if not allowed:
        raise HttpError(403, f"add the origin {origin!r:.100} to ROUTER_CORS_ORIGINS")
    asked = headers.get("Access-Control-Request-Headers", "")
    granted = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() and asked.isprintable() else "",
        "Access-Control-Max-Age": _PREFLIGHT_KEPT_S,
    }
    return web.Response(status=204, headers=granted)
