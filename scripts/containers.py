"""The stack under Docker Compose, on upstream images or, where none can be pulled, on stand-ins."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts import base_images
from scripts.cache import CACHE_DIR, CHECKOUT, locked, run, say
from scripts.programs import compose_command
from workergate.errors import SetupError
from workergate.profiles.loader import read_profile
from workergate.runtime.children import without_worker_secrets
from workergate.runtime.files import replace_file
from workergate.settings import READERS
from workergate_cli.images.builder import DEFAULT_BASE, build_image

SERVICES_UID = 10001
TEST_IMAGE = "workergate-services:test"
_STAND_INS: dict[str, Callable[[], str]] = {
    "python": base_images.python_image,
    "redis": base_images.redis_image,
    "ghcr.io/ggml-org/llama.cpp": base_images.llama_image,
}


class Compose:
    """One Compose project. It sees `variables` in place of `.env` and the shell's settings."""

    def __init__(self, variables: Mapping[str, str], files: Sequence[Path] = ()) -> None:
        self.variables = dict(variables)
        self.project = self.variables.get("COMPOSE_PROJECT_NAME", "workergate")
        self._files = [word for file in files for word in ("--file", str(file))]

    def output(self, *arguments: str) -> str:
        return run(*self._command(arguments), cwd=CHECKOUT, env=self._environment())

    def services(self) -> dict[str, Any]:
        services: dict[str, Any] = json.loads(self.output("config", "--format", "json"))["services"]
        return services

    def use_llama_model(self, file: Path) -> None:
        self.variables |= {"MODELS_DIR": str(file.parent), "LLAMA_MODEL": f"/models/{file.name}"}
        self.variables.setdefault("MODEL_NAME", file.stem)

    def use_own_profile(self, path: Path) -> None:
        """Builds its image, if it needs more than packages and none is named."""
        profile = read_profile(path)
        if profile.launch.needs_own_image and "ENGINE_IMAGE" not in self.variables:
            launch, tag = profile.launch, f"{self.project}-own-engine"
            base = (
                ""
                if launch.dockerfile
                else _available("ENGINE_IMAGE", launch.image or DEFAULT_BASE)
            )
            say("Building the engine's image")
            build_image(profile, path, base=base, tag=tag)
            self.variables["ENGINE_IMAGE"] = tag

    def last_words(self) -> str:
        """The output of services that keep exiting. The engine's exit is the bencher's to tell."""
        restarting = self.output("ps", "--services", "--status", "restarting").split()
        names = [name for name in restarting if name != "engine"]
        return self.output("logs", "--tail", "1", *names) if names else ""

    def prepare_images(self, *, with_engine: bool = True) -> None:
        """Pulls or stands in for the upstream images, and builds the services' own."""
        services = self.services()

        def provide(variable: str, image: str) -> None:
            self.variables[variable] = _available(variable, image)

        def build_services() -> None:
            provide("PYTHON_IMAGE", services["reporter"]["build"]["args"]["PYTHON_IMAGE"])
            with locked("services-image"):
                say("Building the services' image")
                self.output("build", "reporter")

        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(build_services)] + [
                pool.submit(provide, f"{name.upper()}_IMAGE", services[name]["image"])
                for name in (("redis", "engine") if with_engine else ("redis",))
                if services[name].get("pull_policy") != "never"
            ]
        for job in jobs:
            job.result()

    def _command(self, arguments: Sequence[str]) -> list[str]:
        return [*compose_command(), "--env-file", os.devnull, *self._files, *arguments]

    def _environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in READERS}
        variables = self.variables.copy()  # `prepare_images` adds to them in other threads
        files = {
            "WORKERGATE_ENV_FILE": _names_file(variables),
            "ENGINE_ENV_FILE": _names_file(without_worker_secrets(variables)),
        }
        return inherited | variables | files


def _names_file(variables: Mapping[str, str]) -> str:
    """The values travel in the environment, so no second parser can read them differently."""
    names = "".join(f"{name}\n" for name in sorted(variables)).encode()
    # Named by its content, so that a command that runs meanwhile cannot change it.
    path = CACHE_DIR / "variables" / hashlib.sha256(names).hexdigest()[:16]
    replace_file(path, names)
    return str(path)


def _available(variable: str, image: str) -> str:
    if run("docker", "image", "ls", "--quiet", image):
        return image
    say(f"Pulling {image}")
    try:
        run("docker", "pull", "--quiet", image)
    except SetupError as error:
        stand_in = _STAND_INS.get(image.rpartition(":")[0])
        if stand_in is None or "cuda" in image:
            raise SetupError(f"{error}Name an image that is at hand in {variable}") from None
        say(f"{image} cannot be pulled, so a stand-in built here takes its place")
        return stand_in()
    return image


def own_state_dir(path: Path) -> dict[str, str]:
    """The variables under which the services can write to a folder of the host."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid == 0:  # the services never run as root
            os.chown(path, SERVICES_UID, SERVICES_UID)
    except OSError as error:
        raise SetupError(f"cannot use {path}: {error.strerror}; change STATE_DIR") from None
    return {"STATE_DIR": str(path), "SERVICES_USER": f"{path.stat().st_uid}:{path.stat().st_gid}"}
