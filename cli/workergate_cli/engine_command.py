"""The command that starts an image's engine, from Vast's variables. No shell ever reads them."""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from workergate import variables as var
from workergate.errors import SetupError
from workergate.files import read_user_text
from workergate.paths import CONFIG_DIR, IMAGES_DIR
from workergate.settings import LOOPBACK, read_variable
from workergate_cli.images import EngineImage

_CHOOSES_PARALLELISM = re.compile(r"--?([\w-]+parallel[-_]size|[tdp]p([-_]size)?)(=|$)")
_CONTINUED_LINE = re.compile(r"\\\r?\n")


@dataclass(frozen=True, repr=False)  # both may hold keys
class EngineCommand:
    words: list[str]
    environment: dict[str, str]


def model_name(image: EngineImage, environ: Mapping[str, str]) -> str:
    """Empty for an engine that takes no model."""
    if not image.model_variable:
        return ""
    name = read_variable(environ, image.model_variable, str) or read_variable(environ, "MODEL_NAME")
    if not name:
        raise SetupError("MODEL_NAME is not set; name the model that the engine should serve")
    return str(name)


def engine_command(
    image: EngineImage, engine_url: str, environ: Mapping[str, str]
) -> EngineCommand:
    model = model_name(image, environ)
    places = {
        "model": model,
        "port": _port(engine_url),
        "images": IMAGES_DIR,
        "config": CONFIG_DIR,
        "python": sys.executable,
        "workspace": read_variable(environ, "WORKSPACE_DIR", var.path) or Path("/workspace"),
    }
    words: list[str] = []
    for word in image.command:
        if word == "{arguments}":
            words += _arguments(image, environ)
        elif word == "{model}" and (flags := image.model_flags):
            words += [flags.path if model.startswith("/") else flags.name, model]
        else:
            words.append(word.format_map(places))
    defaults = {
        name: value.format_map(places)
        for name, value in image.environment.items()
        if not environ.get(name, "").strip()
    }
    return EngineCommand(words, {**environ, **defaults})


def _port(engine_url: str) -> int:
    address = urlsplit(engine_url)
    if address.scheme != "http" or address.hostname not in (LOOPBACK, "localhost", "0.0.0.0"):
        raise SetupError(
            f"MODEL_SERVER_URL is {engine_url!r}, but this image runs its own engine; "
            f"unset it, or use http://{LOOPBACK}:PORT"
        )
    return address.port or 80


def _arguments(image: EngineImage, environ: Mapping[str, str]) -> list[str]:
    words = []
    if image.arguments_variable:
        words += _split(environ.get(image.arguments_variable, ""), image.arguments_variable)
    if image.arguments_file and Path(image.arguments_file).exists():
        words += _split(read_user_text(Path(image.arguments_file)), image.arguments_file)
    if image.parallel_flag and not any(map(_CHOOSES_PARALLELISM.match, words)):
        gpus = read_variable(environ, "GPU_COUNT", var.whole(0))
        if gpus and _wants_all_gpus(environ):
            words += [image.parallel_flag, str(gpus)]
    return words


def _wants_all_gpus(environ: Mapping[str, str]) -> bool:
    answers = (read_variable(environ, name, var.flag) for name in ("AUTO_PARALLEL", "USE_ALL_GPUS"))
    return next((answer for answer in answers if answer is not None), True)


def _split(text: str, source: str) -> list[str]:
    try:
        return shlex.split(_CONTINUED_LINE.sub(" ", text))
    except ValueError as error:  # the text is not shown, because it may hold the engine's key
        raise SetupError(
            f"{source} cannot be split into words ({str(error).lower()}); quote as in a shell"
        ) from None
