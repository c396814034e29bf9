"""Vast's start script runs this when PYWORKER_REPO names this repository.

It starts `workergate up`.

The code runs straight from the clone, so a pull updates it. With arguments, this is the
`workergate` command: `python worker.py status`.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLONE = Path(__file__).resolve().parent
REQUIREMENTS = CLONE / "requirements.txt"
OWN_PACKAGES = CLONE / ".cache" / f"packages-{sys.implementation.cache_tag}"
IMPORT_PATH = [CLONE, CLONE / "cli", *sorted(CLONE.glob("services/*")), OWN_PACKAGES]
VAST_CERTIFICATE = Path("/etc/instance.crt")
VAST_KEY = Path("/etc/instance.key")


def run(*command: "str | Path") -> str:
    """Run a command. Return why it failed, or "" if it succeeded."""
    from workergate.runtime.children import without_worker_secrets

    quiet = without_worker_secrets(os.environ) | {"DEBIAN_FRONTEND": "noninteractive"}
    try:
        done = subprocess.run(
            command,
            env=quiet,
            # Our stdin is the rest of Vast's script, which is piped into bash.
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    if not done.returncode:
        return ""
    return " ".join(done.stderr.split())[-300:] or f"{command[0]} ended with {done.returncode}"


def has_requirements() -> bool:
    try:
        from packaging.requirements import Requirement

        lines = (line.partition("#")[0].strip() for line in REQUIREMENTS.read_text().splitlines())
        return all(
            wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
            for wanted in map(Requirement, filter(None, lines))
        )
    except ImportError:  # This includes PackageNotFoundError.
        return False


def get_requirements() -> str:
    """Install our requirements if they are missing. Return why that failed, or "".

    Vast's script installs them only once: not after a pull, and never with USE_SYSTEM_PYTHON.
    Installing `vastai` may also replace some. We install them in a folder of our own, because the
    engine may share this Python.
    """
    if has_requirements():
        return ""
    print(f"workergate: installing requirements.txt in {OWN_PACKAGES}", flush=True)
    draft = OWN_PACKAGES.with_name("packages-draft")
    shutil.rmtree(draft, ignore_errors=True)
    if shutil.which("uv"):
        install = ["uv", "pip", "install", "--python", sys.executable]
    else:
        install = [sys.executable, "-m", "pip", "install"]
    if failure := run(*install, "--target", draft, "--requirement", REQUIREMENTS):
        return f"cannot install {REQUIREMENTS} ({failure}); add its packages to the image"
    shutil.rmtree(OWN_PACKAGES, ignore_errors=True)
    draft.rename(OWN_PACKAGES)
    sys.path_importer_cache.clear()
    return ""


def get_redis() -> str:
    """Install redis-server if it is missing. Return why that failed, or ""."""
    if shutil.which("redis-server"):
        return ""
    print("workergate: installing redis-server", flush=True)
    # Ignore a failure here: the broken source may not be the one that we need.
    run("apt-get", "update")
    options = ("--yes", "--no-install-recommends", "--option", "DPkg::Lock::Timeout=300")
    if failure := run("apt-get", "install", *options, "redis-server"):
        return f"cannot install redis-server ({failure}); add it to the image, or set REDIS_URL"
    return ""


def script_left_certificate() -> bool:
    """Return whether Vast's start script has left a certificate.

    The script asks for one only if USE_SSL is exactly "true".
    """
    return os.environ.get("USE_SSL") == "true" and VAST_CERTIFICATE.is_file()


def adopt_score(state_dir: Path) -> None:
    """Copy the PyWorker's score into STATE_DIR, but only once, so that it can be deleted there."""
    theirs, ours = CLONE / ".has_benchmark", state_dir / ".has_benchmark"
    seen = state_dir / "pyworker-score-seen"
    if theirs.is_file() and not seen.exists():
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not ours.exists():
            ours.touch(0o600)
            shutil.copyfile(theirs, ours)
        seen.touch(0o600)


def prepare() -> str:
    """Prepare the worker's start. Return why it cannot start, or ""."""
    if sys.version_info < (3, 10):  # noqa: UP036 - USE_SYSTEM_PYTHON may bring any version
        return f"{sys.executable} is older than 3.10; unset USE_SYSTEM_PYTHON"
    if failure := get_requirements():
        return failure
    from workergate.errors import SetupError
    from workergate.settings import read_settings

    try:
        settings = read_settings(os.environ)
        adopt_score(settings.state_dir)
    except SetupError as error:
        return str(error)
    except OSError as error:
        return f"cannot keep the PyWorker's score: {error}"
    os.environ["ROTATE_MODEL_LOG"] = "false"  # Vast's script has already rotated the log.
    if settings.tls_cert_file is None and script_left_certificate():
        os.environ.update(TLS_CERT_FILE=str(VAST_CERTIFICATE), TLS_KEY_FILE=str(VAST_KEY))
    return get_redis() if settings.bundled_redis else ""


def prepare_until_it_works() -> None:
    while True:
        try:
            failure = prepare()
        except (ImportError, OSError) as error:
            failure = f"cannot prepare the worker: {error}"
        if not failure:
            return
        from workergate_cli.launch.boot_error import report_boot_error, wait_to_try_again

        report_boot_error(os.environ, failure)
        wait_to_try_again(failure)


def main(arguments: "list[str]") -> None:
    folders = [str(folder) for folder in IMPORT_PATH]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.getenv("PYTHONPATH")]))
    # These folders are removed from a hosted worker.py's PYTHONPATH.
    os.environ["WORKERGATE_OWN_PATH"] = os.pathsep.join(folders)
    if not arguments:
        prepare_until_it_works()
    command = arguments or ["up", "--stay"]
    os.execv(sys.executable, [sys.executable, "-m", "workergate_cli", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
