"""This module runs a hosted file as `__main__`, and tells the supervisor why it has ended."""

import collections
import contextlib
import os
import signal
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import NoReturn

from workergate_host.supervisor_link import SupervisorLink
from workergate_host.unsupported import UnsupportedError, refuse_unsupported


class _Stop(SystemExit):
    """SIGTERM raises this, so that the lifecycle's exit and the file's own clean-up run."""


def main(file: str, pipe: str, routes_socket: str, calls_socket: str) -> None:
    path, supervisor = Path(file), SupervisorLink(int(pipe))
    _stop_on_sigterm()
    try:
        source = path.read_bytes()
        refuse_unsupported(source, path)
        try:
            from workergate_host.patches import SdkPatches
        except ImportError as error:
            raise UnsupportedError(
                f"{sys.executable} cannot import vastai ({error}); install workergate[sdk], "
                "or set WORKER_PYTHON to a Python that has vastai"
            ) from None
        patches = SdkPatches(path, source, supervisor, routes_socket, calls_socket)
        failures = _collect_thread_failures()
        _run_as_main(path, source)
        _wait_for_threads()
        if failures:
            supervisor.fail(f"{path.name} raised {_describe(failures[-1], path)}")
        supervisor.fail(f"{path.name} has ended{'' if patches.has_run else ' without calling run'}")
    except _Stop:
        return
    except UnsupportedError as error:
        supervisor.fail(f"{path.name} cannot run: {error}")
    except BaseException as error:
        if os.getpid() != supervisor.pid:  # This is a process that the file has forked.
            raise
        traceback.print_exc()
        supervisor.fail(f"{path.name} raised {_describe(error, path)}")


def _stop_on_sigterm() -> None:
    def stop(*_: object) -> NoReturn:
        raise _Stop

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is stop:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, stop)
    os.register_at_fork(after_in_child=restore_default)


def _run_as_main(path: Path, source: bytes) -> None:
    """Run the file so that its imports work, as a script or as a module of its repository."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__, sys.argv = str(path), [str(path)]
    sys.path.insert(0, str(path.parent))
    in_vasts_layout = path.parent.parent.name == "workers"
    root = path.parents[2] if in_vasts_layout else Path.cwd()
    with contextlib.suppress(ValueError):
        if package := path.parent.relative_to(root).parts:
            module.__package__ = ".".join(package)
            sys.path.insert(0 if in_vasts_layout else 1, str(root))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _collect_thread_failures() -> collections.deque[BaseException]:
    failures: collections.deque[BaseException] = collections.deque(maxlen=1)
    show = threading.excepthook

    def record_failure(failure: threading.ExceptHookArgs) -> None:
        show(failure)
        if failure.exc_value:
            failures.append(failure.exc_value)

    threading.excepthook = record_failure
    return failures


def _wait_for_threads() -> None:
    """Wait for the file's threads, because one of them may call `run`.

    An executor's threads are skipped, because they never end.
    """
    for thread in threading.enumerate():
        work = getattr(thread, "_target", None) or type(thread)
        is_executors = str(getattr(work, "__module__", "")).startswith("concurrent.futures")
        if not (thread.daemon or is_executors or thread is threading.current_thread()):
            thread.join()


def _describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
