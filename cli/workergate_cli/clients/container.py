"""This module passes a command to the containers that `make up` has started."""

import os
import subprocess

from workergate.errors import SetupError


def hand_over_to_container(*arguments: str) -> None:
    """Run `workergate ARGUMENTS` in the stack and exit. Return only if there is no such stack."""
    if container := os.environ.get("WORKERGATE_CONTAINER"):
        try:
            status = subprocess.call(["docker", "exec", container, "workergate", *arguments])
        except OSError as error:
            raise SetupError(f"cannot run docker to reach {container}: {error.strerror}") from None
        raise SystemExit(status)
