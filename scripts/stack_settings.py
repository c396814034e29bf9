"""The settings of `make up`: read as `workergate` reads them, and checked before any start."""

import os
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values

from scripts.cache import CHECKOUT
from scripts.model import model_file
from workergate.errors import SetupError
from workergate.profiles.loader import OWN_BACKENDS, load_profile
from workergate.settings import LOOPBACK, READERS, Settings, read_router_settings, read_settings
from workergate.settings.env_file import read_env_file
from workergate.settings.variables import is_loopback

_MODEL_VARIABLES = ("LLAMA_MODEL", "MODEL_NAME")
_FILE_VARIABLES = (
    *("ENGINE_PROFILE", "BENCHMARK_JSON_PATH"),
    *("TLS_CERT_FILE", "TLS_KEY_FILE", "ROUTER_CERT_FILE", "ROUTER_CA_FILE"),
    *("ROUTER_KEYS_FILE", "ROUTER_TEAMS_FILE"),
)
_LOCAL_DIR = CHECKOUT / "local"


def given_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What `.env` sets, and the settings in the environment, which win. Empty is unset."""
    named = environ.get("WORKERGATE_ENV_FILE", "").strip()
    path = Path(named) if named else CHECKOUT / ".env"
    in_file = read_env_file(path, environ) if named or path.is_file() else {}
    passed_on = dotenv_values(CHECKOUT / "compose/settings.env")
    names = {*in_file, *passed_on, "COMPOSE_PROJECT_NAME"}
    values = {
        name: environ.get(name, "").strip() or in_file.get(name, "").strip() for name in names
    }
    return {name: value for name, value in values.items() if value}


def checked(variables: Mapping[str, str]) -> tuple[dict[str, str], Settings]:
    """Also spells in the plainest way what compose.yaml interpolates, such as `WORKER_PORT=3e3`."""
    plain = {"BACKEND": "llama", **variables}
    settings = read_settings(plain)
    if (launch := load_profile(settings).launch).folder:
        plain["BACKEND"] = OWN_BACKENDS[launch.gpu]
    elif settings.hosts_a_file and "BACKEND" not in variables:
        del plain["BACKEND"]
    settings = read_settings(plain)
    if "PUBLIC_IPADDR" in plain and is_loopback(settings.public_ipaddr):
        plain.setdefault("WORKER_HOST", settings.worker_host)  # Compose cannot tell it is loopback
    router = read_router_settings(plain)
    for name in plain.keys() & READERS.keys():
        value = getattr(settings if hasattr(settings, name.lower()) else router, name.lower())
        if name.endswith("_HOST") and ":" in value:
            plain[name] = f"[{value}]"
        elif name.endswith("_HOST") and value == "localhost":
            plain[name] = LOOPBACK
        elif isinstance(value, str | int | float):
            plain[name] = str(value)
    return plain, settings


def container_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """The user's files as the services see them."""
    settings, router = read_settings(variables), read_router_settings(variables)
    paths = {}
    for name in _FILE_VARIABLES:
        if path := getattr(settings if hasattr(settings, name.lower()) else router, name.lower()):
            if not path.resolve().is_relative_to(_LOCAL_DIR):
                raise SetupError(
                    f"{name} is {path}, which the containers cannot see; "
                    f"move the file into local/ and use local/{path.name}"
                )
            paths[name] = str(path.resolve().relative_to(CHECKOUT))
    return paths


def llama_model_file(variables: Mapping[str, str]) -> Path | None:
    """The GGUF file on this machine. None if the model is a repository, for llama.cpp to fetch."""
    variable = next((name for name in _MODEL_VARIABLES if name in variables), None)
    if variable is None:
        return model_file()
    model = variables[variable]
    if not model.lower().endswith(".gguf") and not model.startswith(("/", ".", "~")):
        return None
    path = Path(os.path.expanduser(model)).resolve()  # noqa: PTH111 - never raises
    if not path.is_file():
        raise SetupError(f"{variable} is {model!r}, but there is no such file")
    return path
