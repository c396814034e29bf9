"""An engine's arguments and variables, reduced to what can change its speed. No I/O.

Only what is known to be an address or a secret is left out. Anything else that changes costs one
benchmark, whereas a setting that was left out by a guess would keep a stale score.
"""

import re
import shlex
from collections.abc import Iterable, Mapping

from workergate.settings.redaction import is_secret

_IDLE_OPTION = re.compile(r"--(host|([\w-]+-)?port|api-key|hf-token)")
# With those that Kubernetes sets for a Service.
_ADDRESS_VARIABLE = re.compile(r"(.*_)?(HOST|HOSTNAME|HOST_IP|PORT|PORT_\d+_.*|SERVICE_PORT_.*)")
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SCRIPT_OPTION = re.compile(r"-[a-z]*c")  # as in `sh -c` and `bash -lc`
_CONTINUED_LINE = re.compile(r"\\\r?\n")


def split_words(text: str) -> list[str]:
    """Split as a shell would, and a script among the words too."""
    text = _CONTINUED_LINE.sub(" ", text)
    try:
        words = shlex.split(text)
    except ValueError:  # the launcher complains about it
        return text.split()
    return [
        part.rstrip(";")
        for before, word in zip(["", *words], words, strict=False)
        for part in (split_words(word) if _SCRIPT_OPTION.fullmatch(before) else [word])
    ]


def reduced_arguments(words: Iterable[str]) -> list[list[str]]:
    """Return the words before the first option, and then each option with its values."""
    groups: list[list[str]] = [[""]]
    is_idle_value = False
    for word in words:
        name, equals, value = word.partition("=")
        option = name.replace("_", "-")
        if is_idle_value and not word.startswith("--"):
            is_idle_value = False
        elif _IDLE_OPTION.fullmatch(option):
            is_idle_value = not equals
        elif _OPTION.fullmatch(name):
            is_idle_value = False
            groups.append([option, *([_unspaced(value)] if equals else [])])
        elif not (equals and name.isupper() and _is_idle(name)):
            groups[-1].append(_unspaced(word))
    return sorted(groups, key=lambda group: group[0])  # of a repeated option, the last may win


def reduced_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        # Which of a machine's cards it is makes no difference.
        name: str(text.count(",")) if name.endswith("_VISIBLE_DEVICES") else _unspaced(text)
        for name, text in sorted(variables.items())
        if text.strip() and not _is_idle(name)
    }


def _is_idle(variable: str) -> bool:
    return is_secret(variable) or bool(_ADDRESS_VARIABLE.fullmatch(variable))


def _unspaced(text: str) -> str:
    return "".join(text.split())
