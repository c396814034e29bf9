"""This module makes small blocking requests. It uses the standard library to save memory."""

import functools
import http.client
import ssl
import urllib.error
import urllib.request

_MAX_BODY_BYTES = 16_000_000


@functools.cache
def _opener(tls: ssl.SSLContext | None) -> urllib.request.OpenerDirector:
    no_proxy = urllib.request.ProxyHandler({})
    return urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=tls))


def get(
    url: str,
    key: str,
    timeout_s: float,
    *,
    post: bytes | None = None,
    tls: ssl.SSLContext | None = None,
) -> tuple[int, bytes]:
    """Return the status, and the body if that is 2xx. Raise OSError if there is no HTTP reply."""
    request = urllib.request.Request(url, post)
    if post:
        request.add_header("Content-Type", "application/json")
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with _opener(tls).open(request, timeout=timeout_s) as reply:
            return reply.status, reply.read(_MAX_BODY_BYTES)
    except urllib.error.HTTPError as error:
        error.close()
        return error.code, b""
    except urllib.error.URLError as error:
        raise (error.reason if isinstance(error.reason, OSError) else error) from None
    except (http.client.HTTPException, ValueError):
        raise OSError("not a valid HTTP exchange") from None


def no_answer(url: str, error: OSError) -> str:
    return f"{url} does not answer ({error.strerror or error})"
