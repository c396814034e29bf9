"""This module builds the command that starts an engine, from its profile and Vast's variables.

No shell ever reads the variables. `scripts/generate.py` makes Compose's command from the same
profile.
"""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from workergate.errors import SetupError
from workergate.profiles.launch import filled
from workergate.profiles.schema import Launch, Profile
from workergate.runtime.children import python_command, without_worker_secrets
from workergate.runtime.files import read_user_text
from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR
from workergate.settings import LOOPBACK, Settings, read_variable
from workergate.settings import variables as var

_CONTINUED_LINE = re.compile(r"\\\r?\n")


@dataclass(frozen=True, repr=False)  # There is no repr, because both fields may hold keys.
class EngineCommand:
    words: list[str]
    environment: dict[str, str]


def model_name(launch: Launch, environ: Mapping[str, str]) -> str:
    """Return the name of the model to serve, or "" for an engine that takes none."""
    if not launch.model_variable:
        return ""
    name = read_variable(environ, launch.model_variable, str) or read_variable(
        environ, "MODEL_NAME"
    )
    if not name:
        raise SetupError("MODEL_NAME is not set; name the model that the engine should serve")
    return str(name)


def own_engine(profile: Profile, settings: Settings) -> EngineCommand | None:
    """Return the command for an engine that the user's profile launches.

    Return None if it launches none, or if MODEL_SERVER_URL names an engine on another host.
    """
    address = urlsplit(profile.engine_url or "")
    if not profile.launch.folder or not _is_local(address):
        return None
    launch = ["launch", str(settings.engine_profile), "--port", str(address.port or 80)]
    words = [*python_command("workergate_cli.main"), "--env-file", os.devnull, *launch]
    environ = without_worker_secrets(os.environ)
    return EngineCommand(words, environ | {"MODEL_LOG": str(profile.model_log)})


def engine_command(
    launch: Launch, engine_url: str, environ: Mapping[str, str], **overrides: str
) -> EngineCommand:
    environ = without_worker_secrets(environ)
    placeholders: dict[str, object] = {
        "model": model_name(launch, environ),
        "host": LOOPBACK,
        "port": _port(engine_url),
        "key": read_variable(environ, "ENGINE_API_KEY") or "",
        "images": IMAGES_DIR,
        "config": CONFIG_DIR,
        "python": sys.executable,
        "workspace": read_variable(environ, "WORKSPACE_DIR", var.path) or Path("/workspace"),
        **overrides,
    }
    words: list[str] = []
    for word in shlex.split(launch.command):
        words += (
            _arguments(launch, environ) if word == "{arguments}" else [filled(word, placeholders)]
        )
    defaults = {
        name: text
        for name, value in launch.environment.items()
        if not environ.get(name, "").strip() and (text := filled(value, placeholders))
    }
    # Kubernetes sets VLLM_PORT to an address if a Service is named "vllm", and vLLM then fails.
    kept = {name: text for name, text in environ.items() if not (text and var.is_unset(name, text))}
    return EngineCommand(words, kept | defaults)


def _is_local(address: SplitResult) -> bool:
    return address.scheme == "http" and address.hostname in (LOOPBACK, "localhost", "0.0.0.0")


def _port(engine_url: str) -> int:
    address = urlsplit(engine_url)
    if not _is_local(address):
        raise SetupError(
            f"MODEL_SERVER_URL is {engine_url!r}, but this image runs its own engine; "
            f"unset it, or use http://{LOOPBACK}:PORT"
        )
    return address.port or 80


def _arguments(launch: Launch, environ: Mapping[str, str]) -> list[str]:
    words = _split(environ.get(launch.arguments_variable, ""), launch.arguments_variable)
    if launch.arguments_file and Path(launch.arguments_file).exists():
        words += _split(read_user_text(Path(launch.arguments_file)), launch.arguments_file)
    return words


def _split(text: str, source: str) -> list[str]:
    try:
        return shlex.split(_CONTINUED_LINE.sub(" ", text))
    except ValueError as error:  # The message leaves out the text, which may hold the engine's key.
        raise SetupError(
            f"{source} cannot be split into words ({str(error).lower()}); quote as in a shell"
        ) from None
