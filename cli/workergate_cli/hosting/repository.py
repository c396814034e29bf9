"""This module clones and installs WORKER_REPO, as Vast's start script does with PYWORKER_REPO."""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

from workergate.errors import SetupError
from workergate.profiles.manifest import REPOSITORY_FOLDER, REPOSITORY_STAMP
from workergate.runtime.files import make_private_folder
from workergate.settings import Settings, read_variable
from workergate.settings import variables as var
from workergate_cli.hosting.environment import create_environment, install
from workergate_cli.hosting.git import check_out


class Repository:
    def __init__(self, settings: Settings) -> None:
        self.folder = settings.state_dir / REPOSITORY_FOLDER
        self._settings = settings
        self._sdk_version = os.environ.get("SDK_VERSION", "").strip()
        wanted = settings.worker_repo, settings.worker_ref, self._sdk_version
        self._stamp = hashlib.sha256(repr(wanted).encode()).hexdigest()
        self._stamp_file = settings.state_dir / REPOSITORY_STAMP

    def install(self) -> str:
        """Fetch and install the repository, and return the Python to run it with.

        Code that has served once is not fetched again.
        """
        environment, base = self._stamp_file.parent, self._settings.worker_python or sys.executable
        sees_system = read_variable(os.environ, "USE_SYSTEM_PYTHON", var.flag)
        options = ["--system-site-packages"] if sees_system else []
        python = create_environment(environment, base, *options)
        make_private_folder(self.folder)
        with contextlib.suppress(OSError):
            if self._stamp_file.read_text() == self._stamp and any(self.folder.iterdir()):
                return str(python)
        self._stamp_file.unlink(missing_ok=True)
        check_out(self.folder, self._settings.worker_repo, self._settings.worker_ref or "HEAD")
        if (self.folder / "requirements.txt").is_file():
            install(python, "--requirement", "requirements.txt", cwd=self.folder)
        if self._sdk_version:
            install(python, f"vastai=={self._sdk_version}")
        elif not any(environment.glob("lib/*/site-packages/vastai")):
            # The package vastai-sdk provides `vastai` too.
            install(python, "vastai")
        # This provides distutils, which vastai needs and Python 3.12 lacks.
        install(python, "setuptools")
        return str(python)

    def mark_as_working(self) -> None:
        with contextlib.suppress(OSError):
            self._stamp_file.write_text(self._stamp)

    def worker_file(self) -> Path:
        backend = os.environ.get("BACKEND", "").strip()
        names = ["worker.py"]
        if backend:
            names += [f"workers/{backend}/worker.py", f"workers/{backend}/server.py"]
        for name in names:
            if (self.folder / name).is_file():
                return self.folder / name
        advice = "" if backend else "; for workers/NAME/worker.py, set BACKEND to that name"
        raise SetupError(f"WORKER_REPO holds no {' or '.join(names)}{advice}")


def use_repository_profile(settings: Settings) -> None:
    """Fetch WORKER_PROFILE's repository, and make that file the ENGINE_PROFILE of our children."""
    folder, ref = settings.state_dir / REPOSITORY_FOLDER, settings.worker_ref or "HEAD"
    make_private_folder(folder)
    head = folder / ".git/HEAD"
    # A commit never changes, so a restart on it does not depend on the repository's host.
    if not (head.is_file() and head.read_text().strip() == ref):
        check_out(folder, settings.worker_repo, ref)
    if not (profile := folder / settings.worker_profile).is_file():
        raise SetupError(f"WORKER_REPO holds no {settings.worker_profile}; check WORKER_PROFILE")
    os.environ["ENGINE_PROFILE"] = str(profile)
    for name in ("WORKER_REPO", "WORKER_REF", "WORKER_PROFILE"):
        os.environ.pop(name, None)
