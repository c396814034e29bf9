"""A 404 tells the client if a wrong base URL is its likely cause."""

import re
from collections.abc import Collection

_STANDARD_PATHS = tuple(
    f"/v1/{name}"
    for name in ("models", "chat/completions", "completions", "embeddings", "messages", "responses")
)
_OLLAMAS_OWN = "/api/embeddings"
# Under it, a path that ends like a served one is another route, such as /v1/chat/completions.
_is_right_prefix = re.compile(r"/v1(/(?!v1\b)[\w-]+)*").fullmatch


def why_not_found(path: str, served: Collection[str]) -> str:
    missing = f"no worker serves {path:.100}"
    routes = {*served, *_STANDARD_PATHS}
    for route in sorted(routes, key=len, reverse=True):
        base = path.removesuffix(route.removeprefix("/v1"))
        is_api_route = route.startswith("/v1/") and base != path and path != _OLLAMAS_OWN
        if is_api_route and (base in routes or not _is_right_prefix(base)):
            return (
                f"{missing}; for {route}, OpenAI's clients need a base URL that is this router's "
                "address and /v1, and Anthropic's need the address alone"
            )
    return missing
