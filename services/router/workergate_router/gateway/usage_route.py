"""GET /v1/usage gives a team its own usage, and the operator every team's."""

import datetime

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.runtime.http_server import json_response
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.usage import Usage


class UsageRoute:
    def __init__(self, keys: KeyRegistry, usage: Usage) -> None:
        self._keys = keys
        self._usage = usage

    def routes(self) -> RouteTable:
        return {("GET", "/v1/usage"): self._list}

    async def _list(self, context: RequestContext) -> web.Response:
        key, query = self._keys.authenticate(context.request), context.request.query
        # A filter that was silently ignored would give a wrong bill.
        if unknown := query.keys() - {"from", "to", "api_key"}:
            raise HttpError(400, f"{min(unknown)!r:.50} is not a parameter; use `from` and `to`")
        first = _day("from", query.get("from", ""), datetime.date.min)
        last = _day("to", query.get("to", ""), datetime.date.max)
        if first > last:
            raise HttpError(400, "`from` is later than `to`")
        rows = await self._usage.rows(None if key.is_operator else key.name, first, last)
        return json_response({"object": "list", "data": rows})


def _day(name: str, text: str, default: datetime.date) -> str:
    try:
        return (datetime.date.fromisoformat(text.strip()) if text.strip() else default).isoformat()
    except ValueError:
        raise HttpError(400, f"`{name}` is {text!r:.50}; use a day such as 2026-01-31") from None
