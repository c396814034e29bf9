"""This module recognises what a hosted file cannot use, to name it in an error or a warning."""

import ast
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PYWORKER_FORK_MODULES = ("lib.backend", "lib.server")
_INTERNAL = re.compile(r"backend\.(sessions|_Backend__\w+)$")


class UnsupportedError(Exception):
    pass


def refuse_unsupported(source: bytes, path: Path) -> None:
    """Refuse a file that would start a worker or a client of its own. Call this before it runs."""
    imported = set(_imported(ast.parse(source, str(path))))
    if old := imported.intersection(_PYWORKER_FORK_MODULES):
        raise UnsupportedError(
            f"it imports {min(old)}, as forks of the PyWorker did before the vastai package; "
            "port it to vastai's Worker class, or write a profile"
        )
    names = {name.rpartition(".")[2] for name in imported if name.startswith("vastai")}
    is_deployment = os.environ.get("IS_DEPLOYMENT", "").strip().lower() in ("true", "1")
    if is_deployment or ("Deployment" in names and "Worker" not in names):
        raise UnsupportedError("Deployments are not supported; use Worker with a remote_function")


def internals_used(source: bytes) -> list[str]:
    """Return the package's internals that the file uses, such as `backend.sessions`.

    They do not work here: for example, the proxy keeps the sessions.
    """
    names = (ast.unparse(n) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute))
    return sorted({found[0] for name in names if (found := _INTERNAL.search(name))})


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


class MemberSnapshot:
    """This records the members of some modules and classes before the hosted file runs."""

    def __init__(self, *owners: object) -> None:
        self._members = {owner: dict(vars(owner)) for owner in owners}

    def patched(self, instance: object) -> Iterator[str]:
        """Yield the name of each member that has been replaced, or overridden on `instance`."""
        for owner, members in self._members.items():
            seen = instance if isinstance(owner, type) and isinstance(instance, owner) else owner
            for name, original in members.items():
                holder = seen if inspect.isfunction(original) else owner
                now = inspect.getattr_static(holder, name, None)
                if now is not original and not name.startswith("__"):
                    yield f"{getattr(owner, '__name__', '').rpartition('.')[2]}.{name}"
