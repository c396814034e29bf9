"""The registry holds the API keys: ROUTER_API_KEY, and those of a file that may change."""

import asyncio
import hashlib
import logging
from typing import NoReturn

from aiohttp import web

from workergate.errors import SetupError
from workergate.http.errors import HttpError
from workergate.runtime.credentials import bearer
from workergate.runtime.threads import in_thread
from workergate.settings import RouterSettings
from workergate.settings.keys import router_api_key
from workergate_router.teams.key_file import OPERATOR, Key, parse_keys

log = logging.getLogger(__name__)

_POLL_S = 0.5


def _digest(secret: str) -> bytes:
    """Hash a key for its look-up, so that the time taken says nothing about the valid keys."""
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()


class KeyRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self._operator = Key(OPERATOR, router_api_key(settings))
        self._path = settings.router_keys_file or settings.state_dir / "router-keys"
        self._by_digest: dict[bytes, Key] = {}
        self._load(self._read(must_exist=bool(settings.router_keys_file)))

    def authenticate(self, request: web.BaseRequest, key_in_body: str = "") -> Key:
        """Return the caller's key, or raise a 401."""
        # Anthropic's client sends both headers if it finds a token for each.
        in_headers = bearer(request), request.headers.get("x-api-key", "")
        given = (
            in_headers if any(in_headers) else (key_in_body or request.query.get("api_key", ""),)
        )
        for secret in given:
            if key := self._by_digest.get(_digest(secret)):
                return key
        raise HttpError(
            401,
            f"the API key is {'wrong' if any(given) else 'missing'}; send your own or the one "
            "that `workergate key` prints, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        )

    async def watch_file(self) -> NoReturn:
        """Reload the file once two reads agree, because an editor may be halfway through it."""
        before, complaint = self._text, ""
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                text = await in_thread(self._read)
            except SetupError as error:
                if complaint != (complaint := str(error)):
                    log.error("%s; no key changes until it can be read", error)
                continue
            settled, before, complaint = text == before, text, ""
            if settled and text != self._text:
                self._load(text)
                log.info("%s has changed; %d keys are valid", self._path, len(self._by_digest))

    def _read(self, *, must_exist: bool = False) -> str:
        try:
            # A byte that is not UTF-8 spoils only its own line.
            text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not must_exist:
                return ""
            raise SetupError(f"cannot read {self._path}: {error.strerror}") from None
        if "\0" in text[:4]:  # UTF-16 from its first line on
            raise SetupError(f"{self._path} is not UTF-8 text; save it as UTF-8")
        return text

    def _load(self, text: str) -> None:
        keys, mistakes = parse_keys(text, self._operator, self._by_digest.values())
        for number, mistake in mistakes.items():
            log.error("%s, line %d is skipped: %s", self._path, number, mistake)
        self._text = text
        self._by_digest = {_digest(key.secret): key for key in keys}
        self.ids = frozenset(key.id for key in keys)
