"""Reading a `.env` file."""

import io
import os
import re
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from workergate.errors import SetupError
from workergate.runtime.files import read_user_text
from workergate.settings.variables import is_unset

# The first wins. `make up` writes it, so that commands find the stack that it started.
_DEFAULT_FILES = (Path(".stack.env"), Path(".env"))
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'((?:\\.|[^'\\])*)'", re.DOTALL)


def load_env_files(given: Path | None) -> None:
    """Into the environment, whose own values win."""
    for path in [given] if given else filter(Path.is_file, _DEFAULT_FILES):
        for name, value in read_env_file(path).items():
            if is_unset(name, os.environ.get(name, "")):
                os.environ[name] = value


def read_env_file(path: Path) -> dict[str, str]:
    """The file's variables, with names in upper case."""
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_user_text(path))):
        found = binding.original.string
        is_whole = binding.key is None or (binding.value is not None and "=" not in binding.key)
        if binding.error or not is_whole or "\0" in found:
            blank_lines = found[: len(found) - len(found.lstrip())].count("\n")
            raise SetupError(f"{path}, line {binding.original.line + blank_lines}: use NAME=value")
        if binding.key is None:
            continue
        if quoted := _SINGLE_QUOTED.match(found):
            # As typed, as in Compose and a shell. dotenv would expand ${NAME} and backslashes.
            values[binding.key] = quoted[1].replace("\\'", "'")
        else:
            known = {**os.environ, **values}
            parts = parse_variables(binding.value or "")
            values[binding.key] = "".join(part.resolve(known) for part in parts)
    return {name.upper(): value for name, value in values.items()}
