"""This module reads an endpoint's file. `docs/vast.md` explains the keys.

A value may be a secret, so no error quotes one.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from msgspec import Struct, field
from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.file import read_private_file
from workergate.profiles.schema import Count, NotNegative, Positive, Text
from workergate.settings import variables as var
from workergate.settings.references import expand_strictly


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", text, re.A):
        raise ValueError("`NAME: value`, with letters, digits and _ in the name")
    return text.upper()


def _multiplier(text: str) -> float:
    if (value := var.positive(text)) < 1:
        raise ValueError("a number of 1 or more")
    return value


class Registry(Struct, frozen=True, kw_only=True):
    user: Text
    password: Text


class Repository(Struct, frozen=True, kw_only=True):
    url: Text
    ref: Text = "HEAD"
    profile: Text = ""  # Without one, the repository holds a worker.py.
    workergate: Text  # This is where an instance clones workergate itself.


class EndpointFile(Struct, frozen=True, kw_only=True):
    name: Text
    image: Text = ""
    registry: Registry | None = None
    repository: Repository | None = None
    env: dict[Annotated[str, _variable], Text] = field(default_factory=dict)
    gpus: Text
    disk_gb: Count = 40
    # These have Vast's names, but not its defaults: an idle endpoint rents nothing.
    max_workers: Count = 1
    cold_workers: Annotated[int, var.whole(0)] = 0
    min_load: NotNegative = 0
    min_cold_load: NotNegative = 0
    target_util: Annotated[float, var.share] = 0.9
    cold_mult: Annotated[float, _multiplier] = 1
    inactivity_timeout: Count = 600
    max_queue_time: Positive = 30
    target_queue_time: Positive = 10


def read_endpoint_file(path: Path, environ: Mapping[str, str]) -> EndpointFile:
    """Expand only the name's references, so that `undeploy` needs none of the secrets."""
    file: EndpointFile = read_private_file(path, EndpointFile)
    name = expanded("name", file.name, environ)
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.A):
        raise SetupError(f"{path}: name must be up to 64 ASCII letters, digits, dots and dashes")
    if not (file.image or file.repository):
        raise SetupError(f"{path} does not say what to run; add an image or a repository")
    if file.cold_workers > file.max_workers:
        raise SetupError(f"{path}: cold_workers is above max_workers, which includes them")
    return replace(file, name=name)


def expanded(key: str, text: str, environ: Mapping[str, str]) -> str:
    try:
        return expand_strictly(text, environ).strip()
    except ValueError as error:
        raise SetupError(f"{key} {error}") from None
