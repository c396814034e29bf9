"""This module records which team owns each response that the engine may have stored."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import RedisBus
from workergate.payloads.response_ids import ID_WITHIN_BYTES, response_id

WINDOW = 100_000


class ResponseOwners:
    """This holds the owners of the newest `window` responses. Nobody may continue an older one."""

    def __init__(self, window: int = WINDOW) -> None:
        self._window = window
        self._teams: OrderedDict[str, str] = OrderedDict()
        self._unsaved: list[tuple[str, str]] = []

    def team_of(self, response: str) -> str | None:
        return self._teams.get(response)

    def reserve(self, response: str, team: str) -> bool:
        """Reserve a response id for a team. Return False if another team has it.

        The team cannot continue that response until a reply has carried the id.
        """
        reservation = f"?{response}"
        if {self.team_of(response), self.team_of(reservation)} - {None, team}:
            return False
        self._record(reservation, team)
        return True

    def recorder(self, team: str) -> Callable[[bytes], None]:
        """Return a function that finds the response's id in a reply's pieces, and records it."""
        beginning: bytes | None = b""

        def read(piece: bytes) -> None:
            nonlocal beginning
            if beginning is not None:
                beginning += piece[:ID_WITHIN_BYTES]
                response = response_id(beginning)
                if response or len(beginning) >= ID_WITHIN_BYTES:
                    beginning = None
                if response:
                    self._record(response, team)

        return read

    async def restore(self, bus: RedisBus) -> None:
        stored: Any = await bus.redis.lrange(bus.keys.response_owners, 0, -1)
        for item in stored:
            response, _, team = item.decode(errors="replace").partition(" ")
            self._add(response, team)

    def save(self, bus: RedisBus, write: Pipeline, *, everything: bool) -> None:
        key = bus.keys.response_owners
        owners, self._unsaved = list(self._teams.items()) if everything else self._unsaved, []
        if owners:
            write.rpush(key, *map(" ".join, owners))
            write.ltrim(key, -self._window, -1)

    def _record(self, response: str, team: str) -> None:
        if self._add(response, team):
            self._unsaved.append((response, team))

    def _add(self, response: str, team: str) -> bool:
        if response in self._teams:
            return False
        self._teams[response] = team
        if len(self._teams) > self._window:
            self._teams.popitem(last=False)
        return True
