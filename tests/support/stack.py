"""`make up` in a copy of the checkout, with ports and a Compose project of its own."""

import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

from scripts.cache import run
from scripts.containers import TEST_IMAGE
from scripts.programs import compose_command, docker_runs
from tests.support.checkout import copy_checkout
from tests.support.waiting import HOST, free_port
from workergate.settings import READERS


def without_settings():
    """This environment, which says how to reach Docker and the package indexes."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in READERS and not name.startswith(("COMPOSE_", "MAKE", "WORKERGATE_"))
    }


class Stack:
    """`settings` go into `.env`, typed loosely and saved on Windows. `shell` is exported."""

    def __init__(self, directory, settings, shell):
        self.directory = copy_checkout(directory)
        (directory / ".venv").symlink_to(sys.prefix)
        self.project = f"workergate-test-{uuid.uuid4().hex[:8]}"
        self.ports = {name: free_port() for name in ("ROUTER_PORT", "STATUS_PORT", "WORKER_PORT")}
        self.router_url = f"http://{HOST}:{self.ports['ROUTER_PORT']}"
        own = {"COMPOSE_PROJECT_NAME": self.project, "SERVICES_IMAGE": TEST_IMAGE}
        self.save(self.ports | own | settings)
        self._env = without_settings() | {"XDG_STATE_HOME": str(directory / ".cache")} | shell
        if docker_runs() and (compose := Path(compose_command()[0])).is_absolute():
            # Or each `make` would first ask an older Compose for its version, which is slow.
            self._env["PATH"] = f"{compose.parent}{os.pathsep}{self._env['PATH']}"

    def save(self, settings):
        lines = "".join(f" {name.lower()} = {value} \r\n\r\n" for name, value in settings.items())
        with (self.directory / ".env").open("a", encoding="utf-8-sig", newline="") as file:
            file.write(lines)

    def shell(self, command, status=0):
        """All that the command printed."""
        done = subprocess.run(
            command,
            shell=True,
            cwd=self.directory,
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        assert "Traceback" not in done.stdout
        return done.stdout

    def make(self, target, status=0):
        return self.shell(f"make --old-file .venv/.installed {target}", status)

    def compose(self, *arguments):
        project = ("--env-file", os.devnull, "--project-name", self.project)
        return run(*compose_command(), *project, *arguments)


@contextlib.contextmanager
def stack_in(directory, settings, **shell):
    stack = Stack(directory, settings, shell)
    try:
        yield stack
    finally:
        if docker_runs():
            print(stack.compose("logs", "--tail", "30"))
            stack.compose("down", "--volumes", "--timeout", "0")
        stack.make("down")
