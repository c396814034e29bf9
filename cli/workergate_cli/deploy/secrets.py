"""This module keeps secrets out of Vast's errors and logs, which may quote a template."""

import re
from collections.abc import Iterable, Mapping

from workergate.settings.redaction import HIDDEN

_SECRET_WORD = r"(?:key|token|secret|pass|password|credentials?|auth)"
_SECRET_NAME = re.compile(rf"(?:^|_){_SECRET_WORD}(?:_|$)|{_SECRET_WORD}$", re.I)
# This matches the value of an option such as --api-key, and the login in a URL.
_SECRET_PART = re.compile(rf"(?:{_SECRET_WORD}=|-{_SECRET_WORD} +)(\S+)|://([^/\s]+)@", re.I)
_PIECE = 8
_SHORTEST = 4  # Otherwise `USE_AUTH: 1` would hide every 1.


def secrets_in(variables: Mapping[str, str]) -> set[str]:
    """Return what looks like a secret, by its variable's name or by its place in the value."""
    named = {value for name, value in variables.items() if _SECRET_NAME.search(name)}
    parts = (part for value in variables.values() for part in _SECRET_PART.findall(value))
    return named | set(map("".join, parts))


def hide(text: str, secrets: Iterable[str]) -> str:
    """Hide each piece of a secret, because Vast may have cut or escaped what it quotes."""
    pieces = {
        secret[start : start + _PIECE]
        for secret in secrets
        if len(secret) >= _SHORTEST
        for start in range(max(1, len(secret) - _PIECE + 1))
    }
    characters = list(text)
    for piece in pieces:
        for found in re.finditer(f"(?={re.escape(piece)})", text):
            characters[found.start() : found.start() + len(piece)] = "\0" * len(piece)
    return re.sub("\0+", HIDDEN, "".join(characters))
