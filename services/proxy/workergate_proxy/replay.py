"""Which fully signed tickets have been used."""

import hashlib
import heapq
from collections.abc import Iterable

WINDOW = 100_000
MARK_BYTES = 12


def ticket_mark(reqnum: int, message: bytes) -> int:
    """Ordered by `reqnum`. The digest tells apart two control planes that use the same one."""
    return reqnum << 32 | int.from_bytes(hashlib.blake2s(message, digest_size=4).digest(), "big")


class UsedTickets:
    """The newest `window` marks. Anything older than all of them counts as used."""

    def __init__(self, window: int = WINDOW) -> None:
        self.window = window
        self.marks: set[int] = set()
        self.unsaved: list[int] = []
        self._oldest_first: list[int] = []

    def use(self, mark: int) -> bool:
        """False if it has been used before."""
        fresh = self._add(mark)
        if fresh:
            self.unsaved.append(mark)
        return fresh

    def restore(self, marks: Iterable[int]) -> None:
        for mark in marks:
            self._add(mark)

    def _add(self, mark: int) -> bool:
        if mark in self.marks:
            return False
        if len(self.marks) < self.window:
            heapq.heappush(self._oldest_first, mark)
        elif mark > self._oldest_first[0]:
            self.marks.remove(heapq.heapreplace(self._oldest_first, mark))
        else:
            return False
        self.marks.add(mark)
        return True
