"""An engine's arguments and variables, reduced to what can change its speed. No I/O.

Addresses, secrets and temporary folders are left out, and so is the way in which they are written.
"""

import re
import shlex
from collections.abc import Iterable, Mapping

_SECRET = re.compile(r"(^|_)(\w*key|token|hft|secret|password|passwd|credentials?)(_?file)?$|keys$")
_ADDRESS = re.compile(r"(^|_)(port|host|hostname|bind|listen|addr|address|ip|url|uds|socket)(_|$)")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_CONTINUED_LINE = re.compile(r"\\\r?\n")
_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")
_PORT_OF_ADDRESS = re.compile(r"(://[^/:\s]+|localhost|\d+\.\d+\.\d+\.\d+):\d+")
_LONGEST_SHORT_OPTION = 6  # a longer word that begins with one dash may be a key


def split_words(text: str) -> list[str]:
    """Split as a shell would. Text that cannot be split is the launcher's to complain about."""
    text = _CONTINUED_LINE.sub(" ", text)
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def without_login(text: str) -> str:
    return _LOGIN.sub("", text)


class Reducer:
    def __init__(self, engine_port: int | None, temporary_folders: Iterable[str]) -> None:
        self._port = str(engine_port)
        folders = "|".join(re.escape(folder.rstrip("/")) for folder in temporary_folders)
        # The name of a file in such a folder stays if it may be that of a model.
        self._temporary = re.compile(
            rf"(?<![\w.-])(?:{folders})/(?:[^,:\"']*/(?=[^/]+\.(?:gguf|safetensors)$)|[^,:\"']*)"
        )

    def arguments(self, words: Iterable[str]) -> list[list[str]]:
        """Return the words before the first option, and then each option with its values."""
        groups: list[list[str]] = [[""]]
        for word in words:
            name, equals, value = word.partition("=")
            awaits_key = len(groups[-1]) == 1 and _SECRET.search(_plain(groups[-1][0]))
            may_be_key = not word.startswith("--") and len(word) > _LONGEST_SHORT_OPTION
            if _OPTION.fullmatch(name) and not (awaits_key and may_be_key):
                groups.append([name.replace("_", "-"), *([value] if equals else [])])
            else:
                groups[-1].append(word)
        kept: list[list[str]] = []
        for name, *values in groups:
            if _ADDRESS.search(_plain(name)):
                kept[0] += self._values(values[1:])
            elif not _SECRET.search(_plain(name)):
                kept.append([name, *self._values(values)])
        return sorted(kept, key=lambda group: group[0])  # of a repeated option, the last may win

    def variables(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            # Which of a machine's cards it is makes no difference.
            name: str(text.count(",")) if name.endswith("_VISIBLE_DEVICES") else self._value(text)
            for name, text in sorted(variables.items())
            if text.strip() and not (_SECRET.search(_plain(name)) or _ADDRESS.search(_plain(name)))
        }

    def _values(self, words: Iterable[str]) -> list[str]:
        kept: list[str] = []
        for word in words:
            if found := _ASSIGNMENT.fullmatch(word):
                kept += map("=".join, self.variables({found[1]: found[2]}).items())
            elif word != self._port:
                kept.append(self._value(word))
        return kept

    def _value(self, text: str) -> str:
        if len(words := text.split()) > 1 and any(map(_OPTION.match, words)):  # for `sh -c`
            return repr(self.arguments(split_words(text)))
        text = _PORT_OF_ADDRESS.sub(r"\1", without_login("".join(words)))
        return self._temporary.sub("<temporary>", text)


def _plain(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_").replace(".", "_")
