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
        found = binding.original.string
        is_whole = binding.key is None or (binding.value is not None and "=" not in binding.key)
        if binding.error or not is_whole or "\0" in found:
            blank_lines = found[: len(found) - len(found.lstrip())].count("\n")
            raise SetupError(f"{path}, line {binding.original.line + blank_lines}: use NAME=value")
    values = dotenv_values(stream=io.StringIO(text))
    return {name.upper(): value or "" for name, value in values.items()}
