"""The registry holds the API keys: ROUTER_API_KEY, and those of a file that may change."""

import logging
from collections.abc import Callable
from typing import NoReturn

from aiohttp import web

from workergate.http.errors import HttpError
from workergate.runtime.credentials import bearer
from workergate.settings import RouterSettings
from workergate.settings.keys import router_api_key, router_keys_path
from workergate_router.teams.key_file import OPERATOR, Key, parse_keys
from workergate_router.teams.watched_file import WatchedFile

log = logging.getLogger(__name__)


class KeyRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self._operator = Key(OPERATOR, router_api_key(settings))
        self._file = WatchedFile(
            router_keys_path(settings), must_exist=bool(settings.router_keys_file)
        )
        self._file.must_exist = False  # once the router runs, deleting the file removes its keys
        # Python hashes text with a secret of its own, so a look-up's time says nothing of the keys.
        self._by_secret: dict[str, Key] = {}
        self.seen_teams: set[str] = set()  # those that have had a key since the start
        self._load()

    def authenticate(self, request: web.BaseRequest, key_in_body: str = "") -> Key:
        """Return the caller's key, or raise a 401."""
        # Anthropic's client sends both headers if it finds a token for each.
        in_headers = bearer(request), request.headers.get("x-api-key", "")
        given = (
            in_headers if any(in_headers) else (key_in_body or request.query.get("api_key", ""),)
        )
        for secret in given:
            if key := self._by_secret.get(secret.strip()):
                return key
        raise HttpError(
            401,
            f"the API key is {'wrong' if any(given) else 'missing'}; send your own or the one "
            "that `workergate key` prints, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        )

    async def watch_file(self, on_change: Callable[[], None]) -> NoReturn:
        def reload() -> None:
            self._load()
            log.info("%s has changed; %d keys are valid", self._file.path, len(self._by_secret))
            on_change()

        await self._file.watch(reload)

    def _load(self) -> None:
        keys, mistakes = parse_keys(self._file.text, self._operator, self._by_secret.values())
        self.problems = [
            f"{self._file.path}, line {number} is skipped: {mistake}"
            for number, mistake in mistakes.items()
        ]
        for problem in self.problems:
            log.error("%s", problem)
        self._by_secret = {key.secret: key for key in keys}
        self.valid, self.by_team = keys, {key.name: key for key in keys}
        self.seen_teams.update(self.by_team)
        self.team_names = frozenset(self.by_team)
