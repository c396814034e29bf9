"""Recognising what cannot be hosted, so that it is refused or warned of by name."""

import ast
import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path

_BEFORE_THE_PACKAGE = ("lib.backend", "lib.server")
_INTERNAL = re.compile(r"backend\.(sessions|_Backend__\w+)$")


class UnsupportedError(Exception):
    pass


def check_style(source: bytes, path: Path) -> None:
    """Before the file runs, because these would start a worker or a client of their own."""
    imported = set(_imported(ast.parse(source, str(path))))
    if old := imported.intersection(_BEFORE_THE_PACKAGE):
        raise UnsupportedError(
            f"it imports {min(old)}, as forks of the PyWorker did before the vastai package; "
            "port it to vastai's Worker class, or write a profile"
        )
    names = {name.rpartition(".")[2] for name in imported if name.startswith("vastai")}
    is_deployment = os.environ.get("IS_DEPLOYMENT", "").strip().lower() in ("true", "1")
    if is_deployment or ("Deployment" in names and "Worker" not in names):
        raise UnsupportedError("Deployments are not supported; use Worker with a remote_function")


def internals_used(source: bytes) -> list[str]:
    """The package's own sessions are always empty here: the proxy keeps the real ones."""
    names = (ast.unparse(n) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute))
    return sorted({found[0] for name in names if (found := _INTERNAL.search(name))})


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


class Originals:
    """The members of some modules and classes, as they were before the file ran."""

    def __init__(self, *owners: object) -> None:
        self._members = {owner: dict(vars(owner)) for owner in owners}

    def patched(self, instance: object) -> Iterator[str]:
        """Those that are others now, and the methods that `instance` no longer inherits."""
        for owner, members in self._members.items():
            seen = instance if isinstance(owner, type) and isinstance(instance, owner) else owner
            for name, original in members.items():
                holder = seen if inspect.isfunction(original) else owner
                now = inspect.getattr_static(holder, name, None)
                if now is not original and not name.startswith("__"):
                    yield f"{getattr(owner, '__name__', '').rpartition('.')[2]}.{name}"
