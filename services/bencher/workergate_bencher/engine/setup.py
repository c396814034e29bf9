"""What the engine is made of, as far as the worker can see. These calls block.

A setup maps each part, such as `arguments`, to text that changes when the part does. A part that
cannot be seen is left out. Whatever might hold a secret is kept only as a digest.
"""

import contextlib
import hashlib
import json
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from workergate.errors import SetupError
from workergate.profiles.launch import environment_folder, requirements_of
from workergate.profiles.manifest import REPOSITORY_FOLDER, REPOSITORY_STAMP
from workergate.profiles.schema import Launch, Profile
from workergate.runtime.blocking_http import get
from workergate.runtime.files import read_user_text
from workergate.settings import READERS, Settings
from workergate.settings.redaction import without_secrets
from workergate_bencher.engine.arguments import Reducer, split_words, without_login
from workergate_bencher.engine.sources import (
    Code,
    checked_out_commit,
    installed_packages,
    read_code,
)

Setup = Mapping[str, str]

_DIGEST = "sha256:"
_IMAGE_VARIABLE = "WORKERGATE_ENGINE_IMAGE"  # set by Compose and by `workergate build`
_HARDWARE_VARIABLES = (
    *("GPU_COUNT", "AUTO_PARALLEL", "USE_ALL_GPUS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
)
# What a shell, a login or a platform sets, often anew for each start.
_SYSTEM_VARIABLE = re.compile(
    r"(OLD)?PWD|(PYTHON)?PATH|HOME|USER|LOGNAME|SHELL|SHLVL|TERM|DISPLAY|LANG|TE?MP(DIR)?"
    r"|VIRTUAL_ENV|(SSH|XDG|LC|VAST|KUBERNETES|POD|OTEL|WORKERGATE)_.*|(?!.*MODEL).*_P?ID"
)
_COMMENT = re.compile(r"(^|\s)#.*")
_LONGEST_FACT = 80


def read_setup(
    profile: Profile, settings: Settings, environ: Mapping[str, str], timeout_s: float
) -> Setup:
    launch = profile.launch
    temporary = {"/tmp", "/var/tmp", environ.get("TMPDIR", "").rstrip("/") or "/tmp"}
    reducer = Reducer(urlsplit(profile.engine_url or "").port, temporary)
    # A hosted file does not say which engine it has, so any engine's arguments count.
    lists = [name for name in environ if name.endswith("_ARGS")] if profile.manifest else []
    lists = sorted(filter(None, {*lists, launch.arguments_variable}))
    words = _words(launch, [environ.get(name, "") for name in lists])
    setup = {"arguments": _digest(reducer.arguments(words))}
    code = Code([], set())
    if folder := _code_folder(profile, settings):
        code = read_code(folder, [launch.dockerfile, *(word.split("=")[-1] for word in words)])
        setup["code"] = _digest(code.digests)
        setup["packages"] = _digest(_packages(profile, settings, environ))
    prefixes = tuple(name.removesuffix("ARGS") for name in lists)
    read = {name for name in code.variables if not _SYSTEM_VARIABLE.fullmatch(name)}
    read |= {*_HARDWARE_VARIABLES, *launch.environment, launch.model_variable}
    variables = launch.environment | {
        name: text
        for name, text in environ.items()
        if (name in read or name.startswith(prefixes)) and text.strip()
        if name not in lists and name not in READERS
    }
    setup["variables"] = _digest(reducer.variables(variables))
    setup["image"] = _image(launch, environ)
    if settings.worker_repo:
        setup["commit"] = checked_out_commit(settings.state_dir / REPOSITORY_FOLDER)
    setup |= _ask_engine(profile, settings, timeout_s)
    return {part: text for part, text in setup.items() if text}


def changes(before: Setup, now: Setup) -> str:
    """Say what differs among the parts that both know, or nothing."""
    return "; ".join(
        f"the engine's {part} changed"
        + ("" if now[part].startswith(_DIGEST) else f" from {before[part]!r} to {now[part]!r}")
        for part in now
        if before.get(part, now[part]) != now[part]
    )


def _digest(value: object) -> str:
    return _DIGEST + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _words(launch: Launch, given: list[str]) -> list[str]:
    """The placeholders stay unfilled, because they stand for ports, keys and folders."""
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


def _packages(profile: Profile, settings: Settings, environ: Mapping[str, str]) -> list[list[str]]:
    """Those that are asked for, and those that are installed if this process can see them."""
    launch, wanted = profile.launch, ""
    with contextlib.suppress(SetupError):  # the engine's launcher says what is wrong
        wanted = requirements_of(launch)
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
    lines = (_COMMENT.sub("", without_login(line)) for line in wanted.lower().splitlines())
    return [
        sorted(filter(None, ("".join(line.split()) for line in lines))),
        sorted(launch.system_packages),
        installed_packages(Path(python or sys.executable)),
    ]


def _image(launch: Launch, environ: Mapping[str, str]) -> str:
    """Compose cannot read a profile, so for a default image it names the profile's key."""
    name = environ.get(_IMAGE_VARIABLE, "").strip()
    defaults = {"launch.image": launch.image, "launch.cpu_image": launch.cpu_image or launch.image}
    return (defaults[name] or "workergate's own") if name in defaults else name


def _ask_engine(profile: Profile, settings: Settings, timeout_s: float) -> dict[str, str]:
    if not (about := profile.about):
        return {}
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        url = f"{profile.engine_url}{about.route}"
        facts = json.loads(get(url, settings.engine_api_key, timeout_s)[1])
        return {
            name: without_secrets(str(fact), settings)[:_LONGEST_FACT]
            for name in about.fields
            if isinstance(fact := facts.get(name), str | int | float)
        }
    return {}
