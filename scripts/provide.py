"""`python -m scripts.provide PROGRAM... -- COMMAND...`: runs COMMAND with those on its PATH."""

import os
import sys
from pathlib import Path

from scripts.cache import say
from scripts.programs import system_program
from workergate.errors import SetupError


def path_with(*programs: str) -> str:
    """This environment's own commands come first, as if it were activated."""
    inherited = os.get_exec_path()
    folders = [str(system_program(name).parent) for name in programs]
    return os.pathsep.join(dict.fromkeys([str(Path(sys.executable).parent), *inherited, *folders]))


def main(arguments: list[str]) -> None:
    split = arguments.index("--")
    try:
        os.environ["PATH"] = path_with(*arguments[:split])
    except SetupError as error:
        say(str(error))
        sys.exit(1)
    os.execvp(arguments[split + 1], arguments[split + 1 :])


if __name__ == "__main__":
    main(sys.argv[1:])
