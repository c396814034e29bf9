"""This module calls Vast. It waits out 429s, and hides secrets in whatever Vast says."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from workergate.errors import SetupError
from workergate.settings import read_router_settings
from workergate.vast.client import ControlPlaneClient, ControlPlaneError
from workergate_cli.clients.tickets import vast_control_plane
from workergate_cli.deploy.account import Account, Group, Template, Worker
from workergate_cli.deploy.release import Fields
from workergate_cli.deploy.secrets import hide

T = TypeVar("T")

# Vast wants some seconds between two calls of a route. Other failures get only the first pauses.
_PAUSES_S = (0.25, 1, 2, 4, 8, 15, 30)
_PAUSES_AFTER_FAILURE = 3
_LOG_LINES = 200


class Vast:
    def __init__(self, client: ControlPlaneClient, secrets: Iterable[str]) -> None:
        self._client = client
        self._secrets = {client.config.key, *secrets}

    async def account(self) -> Account:
        user = read_field(await self.console("GET", "users/current"), "id", int)
        filters = {
            "select_cols": '["*"]',
            "select_filters": json.dumps({"creator_id": {"eq": user}}),
        }
        listed = await self.console("GET", f"template/?{urlencode(filters)}")
        templates = [
            t
            for t in read_field(listed, "templates", list[Template])
            if t.creator_id in (user, None)
        ]
        endpoints = await self._endpoints()
        groups = read_field(
            await self.console("GET", "workergroups/?client_id=me"), "results", list[Group]
        )
        return Account(templates, endpoints, groups)

    async def endpoint_named(self, name: str) -> Fields:
        named = {str(each.get("endpoint_name")): each for each in await self._endpoints()}
        if name not in named:
            names = ", ".join(sorted(named)) or "none"
            raise SetupError(f"there is no endpoint named {name!r}; there are: {names}")
        return named[name]

    async def _endpoints(self) -> list[Fields]:
        listed = await self.console("GET", "endptjobs/?client_id=me")
        endpoints = read_field(listed, "results", list[Fields])
        self._secrets |= {str(each["api_key"]) for each in endpoints if each.get("api_key")}
        return endpoints

    async def console(self, method: str, path: str, body: Fields | None = None) -> Any:
        """A call that creates or deletes is sent again only if Vast has refused it with 429."""
        url = f"{self._client.config.console_url}/api/v0/{path}"
        return await self._call(method, url, body, repeatable=method in ("GET", "PUT"))

    async def workers(self, endpoint_id: int) -> list[Worker]:
        reply = await self._autoscaler("get_endpoint_workers", id=endpoint_id)
        # Vast's client expects a list, and its manual an object. A new endpoint may get an error.
        if isinstance(reply, dict) and "error_msg" in reply:
            return []
        return read_field(
            {"workers": reply} if isinstance(reply, list) else reply, "workers", list[Worker]
        )

    async def log(self, endpoint: Fields) -> list[str]:
        """Vast's client and its manual name different fields, so both kinds are sent and read."""
        names = {"id": endpoint["id"], "endpoint": endpoint["endpoint_name"]}
        reply = await self._autoscaler("get_endpoint_logs", **names, tail=_LOG_LINES)
        texts = map(reply.get, ("info0", "info1", "logs")) if isinstance(reply, dict) else ()
        text = "\n".join(each for each in texts if isinstance(each, str))
        return hide(text, self._secrets).splitlines()

    async def ask_for_worker(self, endpoint: Fields, request_idx: int) -> int:
        """Ask as a waiting client does, and return the index to ask with next time."""
        url, key = f"{self._client.config.autoscaler_url}/route/", endpoint.get("api_key", "")
        query = {"endpoint": endpoint["endpoint_name"], "cost": 1, "request_idx": request_idx}
        reply = await self._call("POST", url, query | {"api_key": key}, repeatable=True, key=key)
        return read_field({"request_idx": request_idx} | reply, "request_idx", int)

    async def _autoscaler(self, route: str, **body: object) -> Any:
        config = self._client.config
        url = f"{config.autoscaler_url}/{route}/"
        return await self._call("POST", url, body | {"api_key": config.key}, repeatable=True)

    async def _call(
        self, method: str, url: str, body: Fields | None, *, repeatable: bool, key: str = ""
    ) -> Any:
        attempt = 0
        while True:
            try:
                reply = await self._client.call(method, url, object, body, key)
                break
            except ControlPlaneError as error:
                retries = _PAUSES_AFTER_FAILURE if repeatable and error.is_transient else 0
                if attempt >= (len(_PAUSES_S) if error.status == 429 else retries):
                    raise ControlPlaneError(hide(str(error), self._secrets), error.status) from None
            await asyncio.sleep(_PAUSES_S[attempt])
            attempt += 1
        if isinstance(reply, dict) and reply.get("success") is False:
            reason = hide(str(reply.get("msg") or reply.get("error") or "no reason"), self._secrets)
            raise ControlPlaneError(f"Vast refused: {reason:.500}", 400)
        return reply


def read_field(reply: Any, name: str, shape: type[T]) -> T:
    try:
        value: T = msgspec.convert(reply.get(name), shape)
    except (AttributeError, msgspec.ValidationError):
        raise ControlPlaneError(f"Vast's answer has no usable `{name}`") from None
    return value


def with_vast(work: Callable[[Vast], Awaitable[T]], secrets: Iterable[str] = ()) -> T:
    """Do `work` in the account of VAST_API_KEY."""
    config = vast_control_plane(read_router_settings(os.environ))

    async def run() -> T:
        async with ControlPlaneClient(config) as client:
            return await work(Vast(client, secrets))

    return asyncio.run(run())
