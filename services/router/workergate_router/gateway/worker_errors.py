"""A worker's error as the gateway's own: a refusal to try again after, or an answer to pass on."""

import re

import msgspec
from aiohttp import web

from workergate.http.upstream import UpstreamConnection
from workergate.payloads.error_text import error_text
from workergate.runtime.reply_headers import describes_the_body
from workergate_router.inbound import DO_NOT_REPEAT, RefusalError, speaks_anthropic

NOT_STARTED = (429, 503)

_MOST_BYTES = 65_536
_SHORTEST_REST_S = 0.25
_LONGEST_REST_S = 60
_PROXYS_OWN = re.compile(rb'"cause": ?"(\w+)"')
_NO_ROOM_FOR_JOBS = (b"too_many_jobs", b"cannot_store")


class WorkerError(RefusalError):
    def __init__(self, reply: UpstreamConnection, body: bytes) -> None:
        message, self._document = error_text(body)
        headers = {name: value for name, value in reply.headers if not describes_the_body(name)}
        status = reply.status
        if status == 401:
            # The caller's own key was right, and a 401 would say otherwise.
            message = f"the worker refused the router's ticket, or the engine its key: {message}"
            status, headers, self._document = 502, {}, None
        elif status >= 500 and status not in NOT_STARTED:
            headers |= DO_NOT_REPEAT
        super().__init__(status, message, headers)
        cause = _PROXYS_OWN.search(body)
        self.is_the_engines = cause is None
        # Such as a job's `state`, which its client reads beside the message
        self._details = {} if cause is None else _details_of(body)
        self.has_no_room_for_jobs = cause is not None and cause[1] in _NO_ROOM_FOR_JOBS
        asked = next((text for name, text in headers.items() if name.lower() == "retry-after"), "")
        asked_s = float(asked) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", asked.strip()) else 0
        self.rest_s = min(max(asked_s, _SHORTEST_REST_S), _LONGEST_REST_S)

    def document(self, request: web.BaseRequest) -> dict[str, object]:
        """An engine's error that has the right shape already is left as it is."""
        given = self._document
        if given and speaks_anthropic(request) == (given.get("type") == "error"):
            return given
        return self._details | super().document(request)


def _details_of(body: bytes) -> dict[str, object]:
    try:
        return msgspec.json.decode(body, type=dict[str, object])
    except (ValueError, RecursionError):
        return {}


async def read_error(reply: UpstreamConnection) -> WorkerError:
    """The reply keeps what was read, so it can still be passed on."""
    while not (reply.complete or reply.broken) and sum(map(len, reply.pieces)) < _MOST_BYTES:
        await reply.progress()
    return WorkerError(reply, b"".join(reply.pieces)[:_MOST_BYTES])
