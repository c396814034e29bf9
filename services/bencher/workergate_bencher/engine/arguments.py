"""These pure functions reduce an engine's arguments and variables to what can affect its speed.

They leave out only what is known to be an address or a secret. Including too much costs one extra
benchmark, whereas leaving out a setting that matters would keep a stale score.
"""

import re
import shlex
from collections.abc import Iterable, Mapping

from workergate.settings.redaction import is_secret

_IGNORED_OPTION = re.compile(r"--(host|([\w-]+-)?port|api-key|hf-token)")
# The pattern includes the variables that Kubernetes sets for a Service.
_ADDRESS_VARIABLE = re.compile(r"(.*_)?(HOST|HOSTNAME|HOST_IP|PORT|PORT_\d+_.*|SERVICE_PORT_.*)")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")  # as in `sh -c` and `bash -lc`
_CONTINUED_LINE = re.compile(r"\\\r?\n")


def split_words(text: str) -> list[str]:
    """Split text into words as a shell would, including a script that is passed with `-c`."""
    text = _CONTINUED_LINE.sub(" ", text)
    try:
        words = shlex.split(text)
    except ValueError:  # The launcher reports the bad quoting.
        return text.split()
    return [
        part.rstrip(";")
        for before, word in zip(["", *words], words, strict=False)
        for part in (split_words(word) if _SCRIPT_OPTION.fullmatch(before) else [word])
    ]


def reduced_arguments(words: Iterable[str]) -> list[list[str]]:
    """Return the words before the first option, and then each option with its values."""
    groups: list[list[str]] = [[""]]
    is_ignored_value = False
    for word in words:
        name, equals, value = word.partition("=")
        option = name.replace("_", "-")
        if is_ignored_value and not word.startswith("--"):
            is_ignored_value = False
        elif _IGNORED_OPTION.fullmatch(option):
            is_ignored_value = not equals
        elif _OPTION.fullmatch(name):
            is_ignored_value = False
            groups.append([option, *([_without_spaces(value)] if equals else [])])
        elif not (equals and name.isupper() and _is_ignored(name)):
            groups[-1].append(_without_spaces(word))
    # The sort is stable, because the order of a repeated option's values can matter.
    return sorted(groups, key=lambda group: group[0])


def reduced_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        # Only the number of GPUs matters, not which ones they are.
        name: str(text.count(",")) if name.endswith("_VISIBLE_DEVICES") else _without_spaces(text)
        for name, text in sorted(variables.items())
        if text.strip() and not _is_ignored(name)
    }


def _is_ignored(variable: str) -> bool:
    return is_secret(variable) or bool(_ADDRESS_VARIABLE.fullmatch(variable))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
