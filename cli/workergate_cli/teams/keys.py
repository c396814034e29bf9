"""This module changes the router's keys file. A change keeps every other byte of the file."""

import codecs
import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workergate.errors import SetupError
from workergate.runtime.files import replace_file
from workergate.settings import RouterSettings
from workergate.settings.keys import existing_router_api_key, router_keys_path
from workergate_router.teams.key_file import OPERATOR, Key, parse_keys, with_key, without_keys

_IF_READ_ONLY = (
    "change the keys where this file comes from: on Kubernetes, that is the chart's keys.named or "
    "your Secret"
)


def ending(key: Key) -> str:
    """Return the part of a key that may be shown, which is never more than a quarter of it."""
    return key.secret[len(key.secret) - min(4, len(key.secret) // 4) :]


class KeyFile:
    def __init__(self, settings: RouterSettings) -> None:
        self.path = router_keys_path(settings)
        self.operator = Key(OPERATOR, existing_router_api_key(settings))
        self._target = Path(os.path.realpath(self.path))  # A symbolic link stays one.

    def valid_keys(self) -> list[Key]:
        """Return the file's valid keys, which leaves out ROUTER_API_KEY."""
        return self._keys_in(self._read()[1])

    def team_with(self, secret: str) -> str | None:
        """Return the team that the file gives this key to, even if it is the operator's too."""
        keys = parse_keys(self._read()[1], Key(OPERATOR, "")).keys
        return next(
            (key.name for key in keys if key.secret == secret and not key.is_operator), None
        )

    def mistakes(self) -> list[str]:
        found = parse_keys(self._read()[1], self.operator).mistakes
        return [f"{self.path}, line {number} is skipped: {why}" for number, why in found.items()]

    def add(self, name: str) -> Key:
        key = Key(name, f"sk-{secrets.token_hex(24)}")
        with self._locked():
            mark, text = self._read()
            self._write(mark, with_key(text, key))
        return key

    def remove(self, name: str, end: str | None) -> list[Key]:
        """Remove the team's keys, or the one that has this end, and return them."""
        with self._locked():
            mark, text = self._read()
            before = self._keys_in(text)
            removed = self._choose([key for key in before if key.name == name], name, end)
            text = without_keys(text, removed)
            # A running router keeps the keys of a team that has a wrong line, and a key that is
            # written under two names would pass to the other.
            still_valid = {key.secret for key in parse_keys(text, self.operator, before).keys}
            if any(key.secret in still_valid for key in removed):
                raise SetupError(
                    f"nothing is removed, because a wrong line would keep a key of {name} valid; "
                    "correct or delete that line first"
                )
            self._write(mark, text)
        return removed

    def _choose(self, keys: list[Key], name: str, end: str | None) -> list[Key]:
        chosen = [key for key in keys if key.secret.endswith(end or "")]
        if not chosen:
            advice = "`workergate key list` shows the keys"
            if name == OPERATOR:
                advice = "to replace the router's own key, set ROUTER_API_KEY and restart it"
            which = " with that ending" if end else ""
            raise SetupError(f"{self.path} has no key of {name}{which}; {advice}")
        if end is not None and len(chosen) > 1:
            raise SetupError(f"{len(chosen)} keys of {name} end like that; give more of the key")
        return chosen

    def _keys_in(self, text: str) -> list[Key]:
        return [key for key in parse_keys(text, self.operator).keys if key != self.operator]

    def _read(self) -> tuple[bytes, str]:
        """Return the byte order mark, if there is one, and the text after it."""
        try:
            content = self._target.read_bytes()
        except FileNotFoundError:
            return b"", ""
        except OSError as error:
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None
        if b"\0" in content[:4]:  # UTF-16 from its first line on
            raise SetupError(f"{self.path} is not UTF-8 text; save it as UTF-8")
        mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        return mark, content.removeprefix(mark).decode(errors="surrogateescape")

    def _write(self, mark: bytes, text: str) -> None:
        content = mark + text.encode(errors="surrogateescape")
        if not self._target.exists():
            # After `sudo`, the router must still be able to read the file in its own folder.
            folder = self._target.parent.stat()
            owner = (folder.st_uid, folder.st_gid) if os.geteuid() == 0 else None
            replace_file(self._target, content, owner=owner)
        elif (old := self._target.stat()).st_mode & 0o222 and os.access(self._target, os.W_OK):
            owner = (old.st_uid, old.st_gid)
            replace_file(self._target, content, stat.S_IMODE(old.st_mode), owner=owner)
        else:
            raise SetupError(f"{self.path} is read-only; {_IF_READ_ONLY}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other commands out. The lock is on the folder, because the file is replaced."""
        try:
            self._target.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = os.open(self._target.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield
            finally:
                os.close(folder)
        except OSError as error:
            is_mounted = error.errno in (errno.EROFS, errno.EBUSY)
            advice = _IF_READ_ONLY if is_mounted else "run this as the user who owns it"
            raise SetupError(f"cannot replace {self.path}: {error.strerror}; {advice}") from None
