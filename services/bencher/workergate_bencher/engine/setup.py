"""These blocking calls describe the engine's setup, so that a change can outdate its score.

A setup maps each part to text that changes when the part does. The parts are `arguments` (the
launch command and every variable that ends in `_ARGS`), `variables` (those that the engine or the
user's code reads), `code` (the source files beside the profile or the hosted file), `packages`,
`image` and `commit`. `about.py` adds what the engine says of itself, such as its version.

A part that the worker cannot see is left out, and one that might hold a secret is kept only as a
digest. A digest also covers whether its files were written after the engine started, because such
files may not be what is running.
"""

import contextlib
import hashlib
import json
import math
import re
import shutil
import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from workergate.errors import SetupError
from workergate.profiles.launch import environment_folder, requirements_of
from workergate.profiles.manifest import REPOSITORY_FOLDER, REPOSITORY_STAMP
from workergate.profiles.schema import Launch, Profile
from workergate.runtime.files import read_user_text
from workergate.runtime.restart_pipe import engine_pipe, file_pipe
from workergate.settings import READERS, Settings
from workergate_bencher.engine.arguments import reduced_arguments, reduced_variables, split_words
from workergate_bencher.engine.sources import (
    Code,
    checked_out_commit,
    installed_packages,
    read_code,
    written_since,
)

Setup = Mapping[str, str]

_DIGEST = "sha256:"
_IMAGE_VARIABLE = "WORKERGATE_ENGINE_IMAGE"  # Compose and `workergate build` set this.
_HARDWARE_VARIABLES = (
    *("GPU_COUNT", "AUTO_PARALLEL", "USE_ALL_GPUS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
)
# A shell, a login or a platform sets these variables, often to new values at each start.
_SYSTEM_VARIABLE = re.compile(
    r"(OLD)?PWD|(PYTHON)?PATH|HOME|USER|LOGNAME|SHELL|SHLVL|TERM|DISPLAY|LANG|TE?MP(DIR)?"
    r"|VIRTUAL_ENV|(SSH|XDG|LC|VAST|KUBERNETES|POD|OTEL|WORKERGATE)_.*"
)
_COMMENT = re.compile(r"(^|\s)#.*")
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_INCLUDED_FILE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)


def read_setup(profile: Profile, settings: Settings, environ: Mapping[str, str]) -> Setup:
    launch, started_at = profile.launch, _started_at(profile, settings)
    # A hosted file or a start script does not say which `_ARGS` variable it reads, so all of them
    # count.
    lists = [name for name, text in environ.items() if name.endswith("_ARGS") and text.strip()]
    lists = sorted(filter(None, {*lists, launch.arguments_variable}))
    words = _words(launch, [environ.get(name, "") for name in lists])
    sources = settings.engine_profile, launch.arguments_file
    is_late = any(written_since(Path(path), started_at) for path in sources if path)
    setup = {"arguments": _digest([reduced_arguments(words), is_late])}
    code = Code([], set())
    if folder := _code_folder(profile, settings):
        named = [launch.dockerfile, *(word.split("=")[-1] for word in words)]
        code = read_code(folder, named, started_at)
        setup["code"] = _digest(code.digests)
        setup["packages"] = _digest(_packages(profile, settings, environ, started_at))
    read = code.variables | set(_SHELL_VARIABLE.findall(launch.command))
    read = {name for name in read if not _SYSTEM_VARIABLE.fullmatch(name)}
    read |= {*_HARDWARE_VARIABLES, *launch.environment, launch.model_variable}
    patterns = [*launch.variables, *(name.removesuffix("ARGS") + "*" for name in lists)]
    variables = launch.environment | {
        name: text
        for name, text in environ.items()
        if name in read or any(fnmatchcase(name, pattern) for pattern in patterns)
        if text.strip() and name not in lists and name not in READERS
    }
    setup["variables"] = _digest(reduced_variables(variables))
    setup["image"] = _image(launch, environ)
    if settings.worker_repo:
        setup["commit"] = checked_out_commit(settings.state_dir / REPOSITORY_FOLDER)
    return {part: text for part, text in setup.items() if text}


def changes(before: Setup, now: Setup) -> str:
    """Describe the changes in the parts that both setups have, or return an empty string."""
    return "; ".join(
        f"the engine's {part} changed"
        + ("" if now[part].startswith(_DIGEST) else f" from {before[part]!r} to {now[part]!r}")
        for part in now
        if before.get(part, now[part]) != now[part]
    )


def _digest(value: object) -> str:
    return _DIGEST + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _started_at(profile: Profile, settings: Settings) -> float:
    """Return when the engine or hosted file started, which is when its restart pipe was made."""
    with contextlib.suppress(OSError):
        if settings.hosts_a_file:
            return file_pipe(settings.state_dir).stat().st_mtime
        if profile.model_log:
            return engine_pipe(profile.model_log).stat().st_mtime
    return math.inf


def _words(launch: Launch, given: list[str]) -> list[str]:
    """Return the words of the launch command and its arguments.

    Placeholders stay unfilled, because they stand for ports, keys and folders.
    """
    if launch.arguments_file:
        with contextlib.suppress(SetupError):
            given = [*given, read_user_text(Path(launch.arguments_file))]
    return [word for text in (launch.command, *given) for word in split_words(text)]


def _code_folder(profile: Profile, settings: Settings) -> Path | None:
    if settings.worker_file:
        return settings.worker_file.parent
    if settings.worker_repo:
        return settings.state_dir / REPOSITORY_FOLDER
    return Path(profile.launch.folder) if profile.launch.folder else None


def _packages(
    profile: Profile, settings: Settings, environ: Mapping[str, str], started_at: float
) -> list[object]:
    """Return the required packages, and the installed ones if this process can see them."""
    launch, wanted = profile.launch, ""
    files = [
        Path(launch.folder, entry) for entry in launch.packages if entry.lower().endswith(".txt")
    ]
    with contextlib.suppress(SetupError):  # The engine's launcher reports the error.
        wanted = requirements_of(launch)
        wanted += _included(wanted, Path(launch.folder), files)
    if settings.worker_file:
        python = shutil.which(settings.worker_python or sys.executable)
    elif settings.worker_repo:
        python = str((settings.state_dir / REPOSITORY_STAMP).parent / "bin/python")
    elif environ.get("WORKERGATE_IMAGE", "").startswith("/"):
        python = shutil.which("python3")
    elif wanted:
        python = str(environment_folder(launch, settings.state_dir) / "bin/python")
    else:
        python = sys.executable
    lines = (_COMMENT.sub("", line) for line in wanted.lower().splitlines())
    return [
        sorted(filter(None, ("".join(line.split()) for line in lines))),
        any(written_since(path, started_at) for path in files),
        sorted(launch.system_packages),
        installed_packages(Path(python or sys.executable)),
    ]


def _included(requirements: str, folder: Path, seen: list[Path]) -> str:
    """Return the text of the files that `-r` and `-c` name, and add those to `seen`."""
    text = ""
    for name in _INCLUDED_FILE.findall(requirements):
        if (path := (folder / name).resolve()) not in seen:
            seen.append(path)
            more = read_user_text(path)
            text += f"{more}\n{_included(more, path.parent, seen)}"
    return text


def _image(launch: Launch, environ: Mapping[str, str]) -> str:
    """Return the engine's image.

    Compose cannot read a profile, so for a default image it gives the name of the profile's key.
    """
    name = environ.get(_IMAGE_VARIABLE, "").strip()
    defaults = {"launch.image": launch.image, "launch.cpu_image": launch.cpu_image or launch.image}
    return (defaults[name] or "workergate's own") if name in defaults else name
