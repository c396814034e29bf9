"""A fork runs a function in a copy of this process, which shares the memory of our imports.

Fork only from a process that has no other thread, no event loop, and none of the user's code.
"""

import atexit
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NoReturn

_ARGUMENTS = slice(45, 47)  # These fields of /proc/PID/stat, after the name, are two addresses.
_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Fork:
    """This is a running copy. It has the part of Popen's interface that a supervisor uses."""

    def __init__(self, run: Callable[[], object]) -> None:
        self.returncode: int | None = None
        # If whoever started us ignored this signal, the system would discard the copy's status.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _flush([sys.stdout, sys.stderr])  # Otherwise both would write what is in the buffers.
        # A collection in the copy would write to every object, and so copy every page. It could
        # also close one of our files, whose number the copy has given to another.
        gc.freeze()
        # Each entry that the copy replaced in this cache would change a count on another page.
        sys._clear_type_cache()
        self.pid = os.fork()
        if not self.pid:
            _run_and_exit(run)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode


def show_as(program: str, name: str) -> None:
    """Have `ps` show this process as "PROGRAM NAME", and `top` as NAME, if the system allows."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(name)
    with contextlib.suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS])
        # Python has its own copy of the command line. The new one must fit in the old one's place.
        if len(words := f"{program}\0{name}\0".encode()) <= end - start:
            with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), words.ljust(end - start, b"\0"), start)


def flush_files_at_exit() -> None:
    """Have this fork write out its loggers and open files at its end, as an interpreter does."""

    def flush() -> None:
        logging.shutdown()
        gc.unfreeze()
        _flush(each for each in gc.get_objects() if type(each) in _BUFFERED_FILES)

    atexit.register(flush)


def _run_and_exit(run: Callable[[], object]) -> NoReturn:
    """Run the exit handlers that `run` adds, and never return into the code that forked."""
    status = 1
    try:
        atexit._clear()
        _drop_descriptors()
        run()
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            _flush([sys.stdout, sys.stderr])
        finally:
            os._exit(status)


def _drop_descriptors() -> None:
    """Keep only stdout and stderr. An inherited lock, for one, would outlive its owner."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A container's limit can be a billion, which is too many to try one by one.
    listed = (int(path.name) for path in Path("/proc/self/fd").glob("*"))
    os.closerange(3, max(listed, default=os.sysconf("SC_OPEN_MAX")) + 1)


def _flush(files: Iterable[IO[Any] | None]) -> None:
    for file in filter(None, files):
        with contextlib.suppress(OSError, ValueError):  # The disk may be full, or the file closed.
            file.flush()
