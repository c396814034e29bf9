"""The calls to sessions' `on_close_route` wait in these files. Every method blocks.

The proxy writes `open/ID.json` when a session opens, which needs no job service. The file moves to
`ended/` with the session's end, and the service removes it when it has made the call.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

import msgspec

from workergate.jobs.delivery import Delivery
from workergate.runtime.files import replace_file


class SessionCalls:
    def __init__(self, state_dir: Path) -> None:
        self._open = state_dir / "session-calls.v1" / "open"
        self._ended = self._open.with_name("ended")

    def hold(self, session_id: str, delivery: Delivery) -> None:
        self._ended.mkdir(0o700, parents=True, exist_ok=True)
        replace_file(self._open / f"{session_id}.json", msgspec.json.encode(delivery))

    def holds(self, session_id: str) -> bool:
        return (self._open / f"{session_id}.json").exists()

    def drop(self, session_id: str) -> None:
        (self._open / f"{session_id}.json").unlink(missing_ok=True)

    def release(self, session_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._open / f"{session_id}.json").replace(self._ended / f"{session_id}.json")

    def release_all(self, but: Collection[str] = ()) -> None:
        for file in self._open.glob("*"):
            if file.suffix != ".json":  # This is a temporary file that a killed proxy left.
                file.unlink()
            elif file.stem not in but:
                self.release(file.stem)

    def released(self) -> set[str]:
        return {file.stem for file in self._ended.glob("*.json")}

    def read(self, session_id: str) -> Delivery:
        """Read a released call. Raise ValueError if its file is damaged."""
        return msgspec.json.decode((self._ended / f"{session_id}.json").read_bytes(), type=Delivery)

    def remove(self, session_id: str) -> None:
        (self._ended / f"{session_id}.json").unlink(missing_ok=True)
