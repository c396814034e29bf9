"""This module checks the `launch` section of a user's profile, and reads the files it names."""

import hashlib
import os
import re
import shlex
from pathlib import Path

from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.schema import Launch, SourceLocation
from workergate.runtime.files import read_user_text

_PLACEHOLDERS = "model|arguments|host|port|key|workspace|images|config|python"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_PLACEHOLDERS})\}}", re.I)
# This matches a line continuation, also after YAML has folded the line. The group matches what must
# be kept: escapes and quoted text.
_CONTINUED_LINE = re.compile(r"""\\\r?\n|(?<=[^\\] )\\ |(\\.|'[^']*'|"(?:\\.|[^"\\])*")""")


def own_launch(launch: Launch, place: SourceLocation) -> Launch:
    command = _CONTINUED_LINE.sub(r"\1", launch.command)
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise SetupError(f"{place}: command: {str(error).lower()}; quote as in a shell") from None
    if not words:
        raise SetupError(
            f"{place}: this section has no command; add one, such as `python server.py {{port}}`"
        )
    return replace(launch, command=command, folder=str(Path(place.file).parent.absolute()))


def filled(text: str, placeholders: dict[str, object]) -> str:
    """Fill in placeholders such as {port}. Other braces, such as JSON's, stay as they are."""
    return _PLACEHOLDER.sub(lambda match: str(placeholders.get(match[1].lower(), match[0])), text)


def environment_folder(launch: Launch, state_dir: Path) -> Path:
    """Return the virtual environment for `packages`. Each model's folder has its own."""
    return state_dir / f"engine-env-{hashlib.sha256(os.fsencode(launch.folder)).hexdigest()[:8]}"


def requirements_of(launch: Launch) -> str:
    """Return `packages` as the text of a requirements file. An entry may name such a file."""
    texts = (
        read_user_text(Path(launch.folder, entry)) if entry.lower().endswith(".txt") else entry
        for entry in launch.packages
    )
    return "".join(f"{text}\n" for text in texts)
