"""Reading a `.env` file."""

import io
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from workergate.errors import SetupError
from workergate.files import read_user_text


def read_env_file(path: Path) -> dict[str, str]:
    """The file's variables, with names in upper case."""
    text = read_user_text(path)
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None) or "\0" in binding.original[0]:
            found = binding.original.string
            blank_lines = found[: len(found) - len(found.lstrip())].count("\n")
            raise SetupError(f"{path}, line {binding.original.line + blank_lines}: use NAME=value")
    values = dotenv_values(stream=io.StringIO(text))
    return {name.upper(): value or "" for name, value in values.items()}
