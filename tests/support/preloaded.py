"""The imports of the fork server in `forking.py`, which every forked command then has for free."""

import gc
import importlib
import pkgutil

import tests.support.forking  # noqa: F401
import workergate.engines
import workergate_cli.commands
import workergate_cli.hosting

for _package in (workergate_cli.commands, workergate_cli.hosting, workergate.engines):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
for _service in ("proxy", "reporter", "bencher", "router"):
    importlib.import_module(f"workergate_{_service}.main")

gc.freeze()  # or each fork's first collection would copy every page
