"""System programs: found, installed where that needs no permission, or named with the command."""

import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from scripts.cache import cached_directory, locked, run, say
from workergate.errors import SetupError

LLAMA_CPP = "llama.cpp=9222=cpu*"
_OLLAMA = "ollama=0.24.0=cpu*"
_COMPOSE = "docker-compose=2.40.1"
# Where the package manager is not ours to use, these come from conda-forge instead.
_CONDA_SPECS = {"redis-server": "redis-server", "nginx": "nginx"}
_NOT_IN_DEBIAN = {"minio": "minio-server=2025.01.20.14.49.07"}


def conda_environment(*specs: str) -> Path:
    """A directory in the cache that holds these packages of conda-forge."""

    def create(prefix: Path) -> None:
        installer = _conda_installer()
        if installer is None:
            raise SetupError(
                f"{' and '.join(specs)} would come from conda-forge, but micromamba, mamba and "
                "conda are all missing; install one (https://mamba.readthedocs.io) and try again"
            )
        say(f"Installing {' '.join(specs)} from conda-forge")
        with locked("conda"):
            channel = ("--override-channels", "--channel", "conda-forge")
            run(installer, "create", "--yes", "--quiet", "--prefix", prefix, *channel, *specs)

    digest = hashlib.sha256(" ".join(specs).encode()).hexdigest()[:8]
    return cached_directory(f"{specs[0].partition('=')[0]}-{digest}", create)


def _conda_installer() -> str | None:
    return next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def system_program(name: str) -> Path:
    """Return a program from the Debian package of the same name, or from conda-forge."""
    if name in _NOT_IN_DEBIAN:
        return Path(_which(name) or conda_environment(_NOT_IN_DEBIAN[name]) / "bin" / name)
    if not _which(name) and os.geteuid() == 0 and shutil.which("apt-get"):
        with locked("apt"):
            if not _which(name):
                _apt_install(name)
    if found := _which(name):
        return Path(found)
    if name in _CONDA_SPECS and _conda_installer():
        return conda_environment(_CONDA_SPECS[name]) / "bin" / name
    raise SetupError(f"{name} is missing; install it, for example: sudo apt-get install {name}")


def _which(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


@functools.cache
def _update_apt() -> None:
    # One unreachable source fails the update, and may not be the one that has the package.
    subprocess.run(["apt-get", "update"], capture_output=True, check=False)


def _apt_install(package: str) -> None:
    say(f"Installing {package}")
    _update_apt()
    options = ("--yes", "--no-install-recommends", "--option", "DPkg::Lock::Timeout=300")
    quiet = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    run("apt-get", "install", *options, package, env=quiet)


def llama_server() -> Path:
    found = shutil.which("llama-server")
    return Path(found) if found else conda_environment(LLAMA_CPP) / "bin/llama-server"


def ollama() -> Path:
    return conda_environment(_OLLAMA) / "bin/ollama"


def _succeeds(*command: str) -> bool:
    try:
        run(*command, timeout=30)
    except (SetupError, OSError, subprocess.TimeoutExpired):
        return False
    return True


@functools.cache
def docker_runs() -> bool:
    return _succeeds("docker", "version", "--format", "{{.Server.Version}}")


@functools.cache
def compose_command() -> tuple[str, ...]:
    """Compose 2.24 or newer, which `compose.yaml` needs for an optional `.env`."""
    for command in (("docker", "compose"), ("docker-compose",)):
        try:
            version = run(*command, "version", "--short").strip().lstrip("v")
        except (SetupError, OSError):
            continue
        if tuple(map(int, version.split(".")[:2])) >= (2, 24):
            return command
    if not _conda_installer():
        raise SetupError(
            "Docker Compose 2.24 or newer is missing; install it, for example: "
            "sudo apt-get install docker-compose-plugin"
        )
    return (str(conda_environment(_COMPOSE) / "bin/docker-compose"),)
