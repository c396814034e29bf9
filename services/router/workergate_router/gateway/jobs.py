"""/v1/jobs. A submission is placed like any call, and the other calls go to the job's worker."""

import asyncio
import contextlib
import json
import time
import weakref
from collections.abc import AsyncIterator

import msgspec

from workergate.http.client import Client
from workergate.http.upstream import UnreachableError, UpstreamConnection, UpstreamError
from workergate.runtime.files import Pieces
from workergate.vast.additions import OfferedRoute, teams_job_key, worker_of_job
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.affinity import Recent
from workergate_router.gateway.call import Call, fields_of, text_of
from workergate_router.gateway.links import Links, failure_of
from workergate_router.gateway.placement import require_present
from workergate_router.gateway.relay import Relay
from workergate_router.gateway.worker_errors import read_error
from workergate_router.inbound import RefusalError
from workergate_router.keys.file import Key

SUBMIT = "/jobs/submit"
# By the gateway's path, the worker's.
JOB_ROUTES = {"/v1/jobs": SUBMIT} | {
    f"/v1{path}": path for path in (SUBMIT, "/jobs/get", "/jobs/result", "/jobs/cancel")
}

_TRY_AGAIN = {"Retry-After": "1"}
_MOST_TERMS_BYTES = 262_144


class Submission(Call):
    """Its path and its fields are those of the request that the job will make."""

    __slots__ = ("_terms", "key_mark")

    def __init__(
        self, body: bytes | bytearray, api_key: Key, request_idx: int, deadline: float
    ) -> None:
        terms = fields_of(body)
        route, payload = text_of(terms.get("route")), terms.pop("payload", None)
        if route is None or payload is None or memoryview(payload)[0] != ord("{"):
            raise RefusalError(
                422, "give the job's `route` as text, and its `payload` as an object"
            )
        if len(body) - len(payload) > _MOST_TERMS_BYTES:
            message = f"the job's fields beside `payload` have over {_MOST_TERMS_BYTES} bytes"
            raise RefusalError(422, message)
        path = "/" + route.strip().removeprefix("/")
        super().__init__(path, payload, api_key, request_idx, deadline)
        self.target = SUBMIT
        self.key_mark: int | None = None
        if key := text_of(terms.get("key"), _MOST_TERMS_BYTES):
            key = teams_job_key(api_key.name, key)
            terms["key"], self.key_mark = msgspec.Raw(json.dumps(key)), hash(key)
        self._terms = b"".join(
            b"%b:%b," % (json.dumps(name).encode(), value) for name, value in terms.items()
        )

    def envelope(self, ticket: object, route: OfferedRoute) -> Pieces:
        start = b'{"auth_data":%b,"payload":{%b"payload":'
        return self._inside(start % (msgspec.json.encode(ticket), self._terms), b"}}", route)


class Jobs:
    def __init__(self, fleet: Fleet, links: Links) -> None:
        self._fleet = fleet
        self._links = links
        self._holders = Recent()
        self._turns: weakref.WeakValueDictionary[int, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def following_its_key(self, call: Submission) -> AsyncIterator[None]:
        """Only a worker knows its jobs' keys, so a repeat must go where the first one went."""
        if (mark := call.key_mark) is None:
            yield
            return
        async with self._turns.setdefault(mark, asyncio.Lock()):
            call.holder_id = self._holders.get(mark)
            try:
                yield
            finally:
                if call.sent_to is not None:
                    self._holders.note([mark], call.sent_to)

    async def pass_on(self, path: str, body: bytes | bytearray, client: Client) -> int:
        """Past the line, and to a worker in any state. Returns the status to count."""
        fields = fields_of(body)
        claim = {name: text_of(fields.get(name)) or "" for name in ("id", "token")}
        if not all(claim.values()):
            raise RefusalError(422, "give the job's `id` and `token`, as its submission got them")
        *others, last = self._holders_of(claim["id"].strip())
        asked = json.dumps(claim).encode()
        for worker in others:
            with contextlib.suppress(RefusalError):  # the next one may have the job
                return await self._ask(worker, path, asked, client)
        return await self._ask(last, path, asked, client)

    async def _ask(self, worker: Worker, path: str, claim: bytes, client: Client) -> int:
        client.trail.note("worker", worker.id)
        link = self._links.to(worker)
        with contextlib.ExitStack() as at_the_end:

            def on_sent(connection: UpstreamConnection) -> None:
                link.open.add(connection)
                at_the_end.callback(link.release, connection)
                at_the_end.callback(link.open.discard, connection)

            headers = client.trail.header_lines()
            try:
                reply = await link.request(
                    "POST", path, "application/json", claim, headers, on_sent
                )
            except UpstreamError as error:
                if isinstance(error, UnreachableError):
                    self._links.leave(link, failure_of(error))
                raise RefusalError(503, failure_of(error), _TRY_AGAIN) from None
            # An engine's error is the job's result, and passes as it is.
            if reply.status >= 400 and not (refusal := await read_error(reply)).is_the_engines:
                raise refusal
            try:
                return reply.status if await Relay(client, 0).pass_on(reply) else 502
            except ConnectionError:
                raise asyncio.CancelledError from None

    def _holders_of(self, job_id: str) -> list[Worker]:
        if (worker_id := worker_of_job(job_id)) is not None:
            if workers := self._fleet.holders_of_jobs(worker_id, time.monotonic()):
                return workers
            require_present(self._fleet, worker_id)
        raise RefusalError(404, "no worker of this router has a job with that id")
