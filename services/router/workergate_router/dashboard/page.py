"""The page needs no key, because it holds no data. It asks its reader for the operator's."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable


def routes() -> RouteTable:
    html = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    # The page handles the operator's key, so nothing but its own script may run in it.
    policy = (
        f"default-src 'none'; script-src {_digest(html, 'script')}; "
        f"style-src {_digest(html, 'style')}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    async def page(_: RequestContext) -> web.Response:
        return web.Response(text=html, content_type="text/html", headers=headers)

    return {("GET", ""): page}  # Paths are looked up without their last slash.


def _digest(html: str, tag: str) -> str:
    content = html.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
