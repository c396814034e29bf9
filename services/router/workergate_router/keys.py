"""The API keys: ROUTER_API_KEY, and the named ones of a file that may change at any time."""

import asyncio
import hashlib
import logging
import re
from pathlib import Path
from typing import NamedTuple, NoReturn

from aiohttp import web

from workergate.errors import SetupError
from workergate.runtime.files import read_user_text
from workergate.runtime.threads import in_thread
from workergate.settings import Settings
from workergate.settings.keys import router_api_key
from workergate_router.inbound import RefusalError, bearer

log = logging.getLogger(__name__)

_DEFAULT_NAME = "default"
_POLL_S = 0.5
_LINE = re.compile(
    r"(?P<name>\w[\w.@-]{0,63})\s*[=:]\s*"
    r"""(?P<quote>["']?)(?![#$])(?P<key>(?:(?!["'])[!-~]){8,})(?P=quote)(?:\s+#.*)?"""
)


class Key(NamedTuple):
    name: str
    secret: str


def parse_keys(text: str, path: Path, default: Key) -> list[Key]:
    """A name may have several keys, so that one can be replaced without a gap."""
    keys = {default.secret: default}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        # No message quotes the line, which may hold a key.
        if not (found := _LINE.fullmatch(line)):
            raise SetupError(
                f"{path}, line {number}: write NAME=KEY, with a name of letters, digits and _.@- "
                "and a key of at least 8 ASCII characters, without spaces or quotes, "
                "that does not begin with # or $"
            )
        key = Key(found["name"].lower(), found["key"])
        if (other := keys.setdefault(key.secret, key)) != key:
            raise SetupError(f"{path}, line {number}: that key is also the key of {other.name}")
    return list(keys.values())


def _digest(secret: str) -> bytes:
    """Keys are looked up by this, so that the time taken says nothing about them."""
    return hashlib.sha256(secret.strip().encode(errors="replace")).digest()


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._default = Key(_DEFAULT_NAME, router_api_key(settings))
        self._path = settings.router_keys_file or settings.state_dir / "router-keys"
        self._text = read_user_text(self._path) if settings.router_keys_file else self._read()
        self._load(self._text)

    def require(self, request: web.BaseRequest, key_in_body: str = "") -> Key:
        # Anthropic's client sends both headers if it finds a token for each.
        in_headers = bearer(request), request.headers.get("x-api-key", "")
        given = (
            in_headers if any(in_headers) else (key_in_body or request.query.get("api_key", ""),)
        )
        for secret in given:
            if key := self._by_digest.get(_digest(secret)):
                return key
        raise RefusalError(
            401,
            f"the API key is {'wrong' if any(given) else 'missing'}; send your own or the one "
            "that `workergate key` prints, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        )

    async def follow_the_file(self) -> NoReturn:
        """A change counts once two reads agree, because an editor may be halfway through it."""
        before, complaint = self._text, ""
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                text = await in_thread(self._read)
                settled, before = text == before, text
                if settled and text != self._text:
                    self._load(text)
                    self._text, complaint = text, ""
                    log.info("%s has changed; %d keys are valid", self._path, len(self._by_digest))
            except SetupError as error:
                if complaint != (complaint := str(error)):
                    log.error("%s; the keys stay as they were", error)

    def _read(self) -> str:
        try:
            self._path.stat()
        except FileNotFoundError:
            return ""
        except OSError:
            pass  # reading it gives the message
        return read_user_text(self._path)

    def _load(self, text: str) -> None:
        keys = parse_keys(text, self._path, self._default)
        self._by_digest = {_digest(key.secret): key for key in keys}
