"""This module parses `teams.yaml`. It reads YAML's nodes, because they know their lines."""

import difflib
import math
import re
from collections.abc import Callable, Set
from typing import Any

import yaml

from workergate_router.teams.team import Team

_NULL = "tag:yaml.org,2002:null"
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}([ ,][0-9]{3})+")
_LARGEST = 1e15
_SMALLEST_SHARE = 1e-6


class MistakeError(Exception):
    def __init__(self, line: int, advice: str) -> None:
        super().__init__(f"line {line}: {advice}")


def parse_teams(
    text: str, before: Set[str] = frozenset(), key_names: Set[str] = frozenset()
) -> dict[str, Team]:
    """Return the teams by name, or raise MistakeError. `before` names the last file's teams."""
    try:
        # Text that was copied from a web page may be indented with no-break spaces.
        root = yaml.compose(text.replace("\xa0", " "), yaml.SafeLoader)
        entries = _entries(root, "write each team as `NAME: {share: 2}`") if root else {}
        teams = {name: _team(name, *nodes) for name, nodes in entries.items()}
    except yaml.MarkedYAMLError as error:
        # The context is where an unclosed bracket or quote began.
        mark = error.context_mark or error.problem_mark
        advice = f"this is not valid YAML: {error.problem}"
        raise MistakeError(mark.line + 1 if mark else 1, advice) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise MistakeError(line, "remove the control character") from None
    except RecursionError:
        raise MistakeError(1, "the file is nested too deeply") from None
    # A misspelt name would lift all the limits of the team that was meant.
    unknown, dropped = teams.keys() - before - key_names, (before & key_names) - teams.keys()
    if unknown and dropped:
        advice = f"no key is named {min(unknown)}, and {min(dropped)} is no longer listed"
        raise _mistake(entries[min(unknown)][0], f"{advice}; correct the name, or add that key")
    return teams


def _team(name: str, name_node: yaml.Node, node: yaml.Node) -> Team:
    if not re.fullmatch(r"\w[\w.@-]*", name):
        raise _mistake(name_node, f"{name!r:.80} cannot be the name of a key")
    values = {}
    entries = _entries(
        node, f"write the settings of {name} as `{{share: 2}}`, or indented below it"
    )
    for field, (field_node, value) in entries.items():
        if field not in _READERS:
            known = difflib.get_close_matches(field, _READERS, 1) or _READERS
            raise _mistake(field_node, f"{field!r:.80} is not a setting; use {', '.join(known)}")
        try:
            values[field] = _READERS[field](value)
        except ValueError as advice:
            raise _mistake(field_node, f"{field} of {name} must be {advice}") from None
    return Team(name, **values)


def _entries(node: yaml.Node, advice: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Return a mapping's key and value nodes, by the key in lower case."""
    if node.tag == _NULL:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise _mistake(node, advice)
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    entries = {}
    for key, value in node.value:
        name = _text(key).lower()
        if name in entries:
            raise _mistake(key, f"{name!r:.80} is written twice")
        if name != "<<":
            entries[name] = key, value
            continue
        for source in value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]:
            merged |= _entries(source, advice)
    return merged | entries


def _mistake(node: yaml.Node, advice: str) -> MistakeError:
    return MistakeError(node.start_mark.line + 1, advice)


def _text(node: yaml.Node) -> str:
    is_text = isinstance(node, yaml.ScalarNode) and node.tag != _NULL
    return node.value.strip() if is_text else ""


def _number(node: yaml.Node) -> float:
    text = _text(node)
    try:
        return float(re.sub("[ ,]", "", text) if _GROUPED_DIGITS.fullmatch(text) else text)
    except ValueError:
        return math.nan


def _share(node: yaml.Node) -> float:
    if not _SMALLEST_SHARE <= (share := _number(node)) <= _LARGEST:
        raise ValueError("a number above 0, such as 3 or 0.5")
    return share


def _limit(node: yaml.Node) -> int:
    # "50.000" is fifty to some people and fifty thousand to others.
    is_ambiguous = re.fullmatch(r"[0-9]+\.[0-9]{3}", _text(node))
    if is_ambiguous or not (0 <= (limit := _number(node)) <= _LARGEST and limit.is_integer()):
        raise ValueError("a whole number, such as 50000; leave it out for no limit")
    return int(limit)


def _models(node: yaml.Node) -> tuple[str, ...]:
    names = tuple(map(_text, node.value if isinstance(node, yaml.SequenceNode) else [node]))
    if not all(names) or any("," in name for name in names):
        raise ValueError("a list of names, such as [small, large]; leave it out for all models")
    return names


_READERS: dict[str, Callable[[yaml.Node], Any]] = {
    "share": _share,
    "requests_per_minute": _limit,
    "tokens_per_minute": _limit,
    "tokens_per_month": _limit,
    "models": _models,
}
