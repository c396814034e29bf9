"""This module fills in placeholders, such as __RANDOM_INT__, in a benchmark payload."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workergate.errors import SetupError
from workergate.hooks import Sample
from workergate.profiles.schema import SourceLocation

RANDOM_INT = "__RANDOM_INT__"

_PLACEHOLDER = re.compile(r"__RANDOM_[\w.-]+?__", re.I)
_INT = re.compile(r"__RANDOM_INT(?:_(-?\d{1,20})_(-?\d{1,20}))?__")
_WORDS = re.compile(r"__RANDOM_WORDS_(\d{1,6})__")


def random_int(sample: Sample) -> int:
    return sample.rng.getrandbits(32)


def places_of_placeholders(text: str, path: Path) -> dict[str, SourceLocation]:
    """Return the line on which each placeholder first stands in a file's text."""
    lines = reversed(list(enumerate(text.upper().split("\n"), 1)))
    return {
        name: SourceLocation(str(path), n)
        for n, line in lines
        for name in _PLACEHOLDER.findall(line)
    }


def fill_placeholders(value: Any, sample: Sample, places: Mapping[str, SourceLocation]) -> Any:
    """Return a copy of `value` with new random values for its placeholders.

    A string that is nothing but an integer placeholder becomes a number.
    """
    if isinstance(value, dict):
        return {key: fill_placeholders(item, sample, places) for key, item in value.items()}
    if isinstance(value, list):
        return [fill_placeholders(item, sample, places) for item in value]
    if not isinstance(value, str):
        return value
    if _INT.fullmatch(value.upper()):
        return _value_for(value.upper(), sample, places)
    return _PLACEHOLDER.sub(lambda match: str(_value_for(match[0].upper(), sample, places)), value)


def holds_placeholder(value: Any) -> bool:
    return bool(_PLACEHOLDER.search(str(value)))


def _value_for(placeholder: str, sample: Sample, places: Mapping[str, SourceLocation]) -> int | str:
    if placeholder == RANDOM_INT:
        return random_int(sample)
    if (span := _INT.fullmatch(placeholder)) and int(span[1]) < int(span[2]):
        return sample.rng.randint(int(span[1]), int(span[2]))
    if words := _WORDS.fullmatch(placeholder):
        return sample.words(int(words[1]))
    where = f"{places[placeholder]}: " if placeholder in places else ""
    raise SetupError(
        f"{where}the benchmark payload holds {placeholder}; use {RANDOM_INT}, "
        "__RANDOM_INT_1_100__ with a lowest and a higher number, "
        "or __RANDOM_WORDS_50__ with any number of words"
    )
