"""Start `workergate` commands by forking a process that has already imported them.

The imports cost more than most tests do. A fork is still a process of its own, which a test can
kill, freeze or limit. What it cannot show is how an interpreter starts and what it imports, so
tests of that start a new one.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

_PRELOADED = "tests.support.preloaded"
_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload([_PRELOADED])


def can_fork_with(env):
    """Return False if `env` has a variable that only a new interpreter would read."""
    return not any(name.startswith(("PYTHON", "MALLOC_")) for name in env)


class ForkedCommand:
    """A running `workergate ARGUMENTS`, with the part of Popen's interface that the tests use.

    Its output is appended to the files `stdout` and `stderr`.
    """

    def __init__(self, arguments, env, cwd, stdout: Path, stderr: Path):
        arguments = list(map(str, arguments))
        self._process = _FORK_SERVER.Process(
            target=_run_in_session, args=(arguments, env, cwd, stdout, stderr), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("workergate", timeout)
        return self.poll()


def _run_in_session(arguments, env, cwd, stdout, stderr):
    os.setsid()
    importlib.import_module(_PRELOADED)  # the fork server says nothing if this import has failed
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    subprocess.Popen = _ForkingPopen
    _run_python("import workergate_cli.__main__", arguments, env)


class _ForkingPopen(subprocess.Popen):
    """Lets a command fork where it would run `python -c`. Other programs start as usual.

    So does the job service, because its parent has a running event loop.
    """

    def __init__(self, args, **options):
        if (
            list(args[:2]) == [sys.executable, "-c"]
            and "preexec_fn" in options
            and args[-1] != "jobs"
        ):
            prepare, env = options["preexec_fn"], dict(options.get("env") or os.environ)

            def run_in_place_of_exec():
                prepare()
                gc.freeze()  # collecting a file of the parent would close a reused descriptor
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Popen takes this for the exec
                _run_python(args[2], args[3:], env)

            options["preexec_fn"] = run_in_place_of_exec
        super().__init__(args, **options)


def _run_python(code, arguments, env):
    """Do what a new interpreter would do for `python -c CODE ARGUMENTS`, and exit."""
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["-c", *arguments]
    gc.enable()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    status = 0
    try:
        exec(code, {"__name__": "__main__"})
    except SystemExit as exit_request:
        status = exit_request.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        threading._shutdown()
        sys.stdout.flush()
    finally:
        os._exit(status)
