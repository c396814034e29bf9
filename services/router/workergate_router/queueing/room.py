"""A waiting request holds a connection and its body. No team may take all of either."""

import collections

from workergate.http.errors import Cause, HttpError
from workergate.settings import MB, HttpLimits


class WaitingRoom:
    """With several teams, each may take half of what the others have left."""

    def __init__(self, limits: HttpLimits) -> None:
        self._most_requests = limits.max_connections
        self._most_bytes = (limits.max_buffered_mb - limits.max_body_mb) * MB  # as in `BodyBudget`
        self.requests: collections.Counter[str] = collections.Counter()
        self._bytes: collections.Counter[str] = collections.Counter()
        self._all_requests = self._all_bytes = 0

    def check(self, team: str, body_bytes: int) -> None:
        """Raise a 429 if the team has its half. Its first request always finds room."""
        requests, size = self.requests[team], self._bytes[team] + body_bytes
        has_half = (
            requests >= self._most_requests - self._all_requests
            or size > self._most_bytes - self._all_bytes - body_bytes
        )
        if requests and has_half:
            message = f"the team {team} has {requests:,} requests waiting, and no room for more"
            raise HttpError(Cause.TEAM_QUEUE_FULL, message)

    def count(self, team: str, body_bytes: int, change: int) -> None:
        self.requests[team] += change
        self._bytes[team] += change * body_bytes
        self._all_requests += change
        self._all_bytes += change * body_bytes
