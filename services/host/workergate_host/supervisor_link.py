"""This module reports the hosted file's state to the supervisor process, as lines of JSON."""

import contextlib
import json
import os
import sys
from typing import NoReturn


class SupervisorLink:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.pid = os.getpid()
        self._pipe = os.fdopen(descriptor, "w")

    def send(self, **changes: object) -> None:
        print(json.dumps(changes), file=self._pipe, flush=True)

    def fail(self, error: str) -> NoReturn:
        """Report an error and exit at once, or the file's threads could keep the process alive."""
        self.send(error=error.encode(errors="backslashreplace").decode())
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)
