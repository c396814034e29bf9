"""This module parses and edits the text of the `router-keys` file.

No message quotes a line, which may hold a key.
"""

import contextlib
import hashlib
import re
from collections.abc import Collection
from typing import NamedTuple

OPERATOR = "default"

_NAME = r"\w[\w.@-]{0,63}"
_LINE = re.compile(
    rf"(?P<name>{_NAME})\s*(?P<sign>[=:])\s*"
    r"""(?P<quote>["']?)(?![#$])(?P<key>(?:(?!["'])[!-~]){8,})(?P=quote)(?:\s+#.*)?"""
)


class Key(NamedTuple):
    name: str
    secret: str

    @property
    def is_operator(self) -> bool:
        return self.name == OPERATOR

    @property
    def id(self) -> str:
        """Return a digest that stands for the key in tickets, so that workers never learn it."""
        return hashlib.sha256(f"{self.name}={self.secret}".encode()).hexdigest()[:16]


class ParsedKeys(NamedTuple):
    keys: list[Key]
    mistakes: dict[int, str]  # by line number


def parse_keys(text: str, operator: Key, before: Collection[Key] = ()) -> ParsedKeys:
    """Parse every right line. A name with a wrong line also keeps the keys it had `before`."""
    lines = dict(enumerate(map(str.strip, text.splitlines()), 1))
    written, mistakes = {}, {}
    for number, line in lines.items():
        if line and not line.startswith("#"):
            try:
                written[number] = _parse_line(line)
            except ValueError as mistake:
                mistakes[number] = str(mistake)
    # A key that is written under two names stays with the one that had it.
    unchanged = set(written.values()).intersection(before)
    by_secret = {key.secret: key for key in (operator, *sorted(unchanged))}
    for number, key in written.items():
        if (owner := by_secret.setdefault(key.secret, key)) != key:
            mistakes[number] = f"that key is also the key of {owner.name}"
    starts = (re.match(_NAME, lines[number]) for number in mistakes)
    mistaken_names = {start[0].lower() for start in starts if start}
    for key in before:
        if key.name in mistaken_names:
            by_secret.setdefault(key.secret, key)
    return ParsedKeys(list(by_secret.values()), dict(sorted(mistakes.items())))


def team_name(typed: str) -> str:
    """Return the name as the router spells it, or raise ValueError with advice."""
    if not re.fullmatch(_NAME, name := typed.lower()):
        raise ValueError("up to 64 letters, digits and _.@-, with a letter or digit first")
    return name


def with_key(text: str, key: Key) -> str:
    """Return the text with one more line, which ends as the first line does."""
    line_end = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
    if text and not text.endswith(("\r", "\n")):
        text += line_end
    return f"{text}{key.name}={key.secret}{line_end}"


def without_keys(text: str, keys: Collection[Key]) -> str:
    """Return the text without the lines of these keys. Every other line stays as it is."""

    def stays(line: str) -> bool:
        with contextlib.suppress(ValueError):
            return _parse_line(line.strip()) not in keys
        return True

    return "".join(filter(stays, text.splitlines(keepends=True)))


def _parse_line(line: str) -> Key:
    if not (found := _LINE.fullmatch(line)):
        raise ValueError(
            "write NAME=KEY, with a name of letters, digits and _.@- and a key of at least 8 ASCII "
            "characters, without spaces or quotes, that does not begin with # or $"
        )
    # `echo NAME=KEY >> FILE` does this to a file whose last line has no line end.
    two_in_one = rf".{{8,}}[\w.@-][={found['sign']}].{{8,}}"
    if not found["quote"] and re.fullmatch(two_in_one, found["key"]):
        raise ValueError(
            "two keys seem to have run together; give each a line, or put the one key in quotes"
        )
    return Key(found["name"].lower(), found["key"])
