"""This module runs git on a repository whose URL may hold a login. No error shows that login."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import unquote

from workergate.errors import SetupError
from workergate_cli.hosting.environment import run_step

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_HTTP_LOGIN = re.compile(r"(https?://)([^/:]*)(?::([^/]*))?@([^/]+)(.*)", re.IGNORECASE)
_CREDENTIAL_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$LOGIN" "$PASSWORD"; }; f'


def without_login(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def check_out(folder: Path, source: str, ref: str) -> None:
    """Check out WORKER_REF. The folder is reused, because the user's code may keep models there."""
    source = str(Path(source).absolute()) if os.path.isdir(source) else source  # noqa: PTH112
    run_step("create the clone of WORKER_REPO", "git", "init", "--quiet", folder)
    git = ("git", "-C", folder)
    named = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"]
    refs = ["+HEAD:refs/fetched/HEAD"] if ref == "HEAD" else named
    _call_remote("fetch WORKER_REPO", ("-C", folder, "fetch", "--prune"), source, *refs)
    for name in (f"refs/fetched/{ref}", f"refs/remotes/origin/{ref}", ref):
        find = ("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        with contextlib.suppress(SetupError):
            commit = run_step("find WORKER_REF", *git, *find)
            break
    else:
        raise SetupError(f"WORKER_REF is {ref!r}, which is no branch, tag or commit there")
    run_step("check out WORKER_REF", *git, "checkout", "--force", "--detach", commit)


def remote_commit(source: str, ref: str) -> str:
    """Return the commit of a branch or tag, without a clone. A commit is returned as it is."""
    listing = _call_remote(f"read {without_login(source)}", ("ls-remote",), source)
    commits = {name: commit for commit, name in map(str.split, listing.splitlines())}
    for name in (ref, f"refs/heads/{ref}", f"refs/tags/{ref}^{{}}", f"refs/tags/{ref}"):
        if name in commits:
            return commits[name]
    if not re.fullmatch(r"[\da-f]{7,64}", ref):
        raise SetupError(f"{without_login(source)} has no branch or tag {ref!r}; push it first")
    return ref


def _call_remote(purpose: str, command: tuple[str | Path, ...], source: str, *refs: str) -> str:
    source, options, login = _split_login(source)
    try:
        return run_step(purpose, "git", *options, *command, "--", source, *refs, cwd=None, **login)
    except SetupError as error:
        raise SetupError(without_login(str(error))) from None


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
