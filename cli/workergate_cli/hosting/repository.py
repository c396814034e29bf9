"""This module clones and installs WORKER_REPO, as Vast's start script does with PYWORKER_REPO."""

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path
from urllib.parse import unquote

from workergate.errors import SetupError
from workergate.profiles.manifest import REPOSITORY_FOLDER, REPOSITORY_STAMP
from workergate.runtime.files import make_private_folder
from workergate.settings import Settings, read_variable
from workergate.settings import variables as var
from workergate_cli.hosting.environment import create_environment, install, run_step

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_HTTP_LOGIN = re.compile(r"(https?://)([^/:]*)(?::([^/]*))?@([^/]+)(.*)", re.IGNORECASE)
_CREDENTIAL_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$LOGIN" "$PASSWORD"; }; f'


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
        try:
            self._check_out()
        except SetupError as error:
            raise SetupError(_CREDENTIALS.sub("", str(error))) from None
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

    def _check_out(self) -> None:
        """Check out WORKER_REF. The folder is reused, because the file may keep models there."""
        source, ref = self._settings.worker_repo, self._settings.worker_ref or "HEAD"
        source = str(Path(source).absolute()) if os.path.isdir(source) else source  # noqa: PTH112
        run_step("create the clone of WORKER_REPO", "git", "init", "--quiet", self.folder)
        git = ("git", "-C", self.folder)
        named = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]
        refs = ["+HEAD:refs/fetched/HEAD"] if ref == "HEAD" else named
        source, options, login = _split_login(source)
        fetch = (*options, "fetch", "--prune", "--", source, *refs)
        run_step("fetch WORKER_REPO", *git, *fetch, cwd=None, **login)
        for name in (f"refs/fetched/{ref}", f"refs/remotes/origin/{ref}", ref):
            find = ("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
            with contextlib.suppress(SetupError):
                commit = run_step("find WORKER_REF", *git, *find)
                break
        else:
            raise SetupError(f"WORKER_REF is {ref!r}, which is no branch, tag or commit there")
        run_step("check out WORKER_REF", *git, "checkout", "--force", "--detach", commit)


def _split_login(source: str) -> tuple[str, list[str], dict[str, str]]:
    """Return the URL without its login, and the options and variables that give git that login.

    Every user can list a process's arguments, but not its environment.
    """
    if not (found := _HTTP_LOGIN.fullmatch(source)):
        return source, [], {}
    scheme, login, password, host, path = found.groups("")
    # A login without a password may be a token, or a user that git's own helpers know.
    options = ["-c", "credential.helper="] if password else []
    options += ["-c", f"credential.{scheme}{host}.helper={_CREDENTIAL_HELPER}"]
    return scheme + host + path, options, {"LOGIN": unquote(login), "PASSWORD": unquote(password)}
