"""This module reads a secret from a request, and compares it in constant time."""

import hmac

from aiohttp import web


def bearer(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def matches(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), secret.encode())
