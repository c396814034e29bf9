"""Reading a `.env` file."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from workergate.errors import SetupError
from workergate.runtime.files import read_user_text
from workergate.settings.references import expand
from workergate.settings.variables import is_unset

# The first wins. `make up` writes it, so that commands find the stack that it started.
_DEFAULT_FILES = (Path(".stack.env"), Path(".env"))
# Quoted text is taken from the line itself, because dotenv reads backslashes unlike Compose.
_QUOTED = re.compile(r"""[^=]*=[^\S\n]*(['"])((?:\\.|(?!\1)[^\\])*)\1""", re.DOTALL)
_ESCAPES = dict(zip('abfnrtv"\\$', [*'\a\b\f\n\r\t\v"\\', "$$"], strict=True))


def load_env_files(given: Path | None) -> None:
    for path in [given] if given else filter(Path.is_file, _DEFAULT_FILES):
        os.environ.update(read_env_file(path))


def read_env_file(path: Path, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the file's variables, with names in upper case. A value in `environ` wins."""
    given = {name: text for name, text in environ.items() if not is_unset(name, text)}
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_user_text(path))):
        name, found = binding.key, binding.original.string
        blank_lines = found[: len(found) - len(found.lstrip())].count("\n")
        place = f"{path}, line {binding.original.line + blank_lines}"
        is_whole = name is None or (binding.value is not None and "=" not in name)
        if binding.error or not is_whole or "\0" in found:
            raise SetupError(f"{place}: use NAME=value")
        if name is None:
            continue
        try:
            values[name] = values[name.upper()] = given.get(name.upper()) or _value(
                name, binding.value or "", found, {**environ, **values, **given}
            )
        except ValueError as error:
            raise SetupError(f"{place}: {name} {error}") from None
    return {name.upper(): values[name.upper()] for name in values}


def _value(name: str, unquoted: str, line: str, known: Mapping[str, str]) -> str:
    if not (quoted := _QUOTED.match(line)):
        return expand(name, unquoted, known)
    if quoted[1] == "'":
        return quoted[2].replace("\\'", "'")
    text = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), quoted[2])
    return expand(name, text, known)
