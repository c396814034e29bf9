"""This module authenticates the calls to /v1/jobs, and passes them to the job service."""

import asyncio
import functools
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.http.fields import Body, parse_object, refuse_unknown_fields
from workergate.http.forwarding import refuse_query
from workergate.jobs.link import Answer
from workergate.jobs.messages import Credentials, ListQuery
from workergate.jobs.request import read_job_request
from workergate.runtime.http_server import json_response
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.handler import Gateway
from workergate_router.gateway.parsing import RequestParser, fields_of, read_body
from workergate_router.gateway.tokens import claim_tokens
from workergate_router.jobs.runs import JobRuns
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.teams.key_file import Key
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.limiter import Limiter
from workergate_router.teams.registry import TeamRegistry

_STEPS = ("submit", "get", "result", "cancel", "delete", "list")


class _ListRequest(Struct):
    state: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    created_before: Annotated[float, Meta(ge=0, le=1e12)] | None = None


class JobRoutes:
    def __init__(
        self,
        *,
        runs: JobRuns,
        keys: KeyRegistry,
        teams: TeamRegistry,
        fleet: Fleet,
        body_budget: BodyBudget,
        parser: RequestParser,
        gateway: Gateway,
        scheduler: Scheduler,
        limiter: Limiter,
    ) -> None:
        self._runs = runs
        self._link = runs.link
        self._keys = keys
        self._teams = teams
        self._fleet = fleet
        self._body_budget = body_budget
        self._parser = parser
        self._gateway = gateway
        self._scheduler = scheduler
        self._limiter = limiter

    def routes(self) -> RouteTable:
        steps = {"/v1/jobs": "submit"} | {f"/v1/jobs/{step}": step for step in _STEPS}
        return {
            ("POST", path): functools.partial(self._serve, path, step)
            for path, step in steps.items()
        }

    async def _serve(self, path: str, step: str, context: RequestContext) -> web.StreamResponse:
        if path in self._fleet.catalog.paths:  # a worker's own route of that name comes first
            return await self._gateway.serve(context)
        key = self._keys.authenticate(context.request)
        record = self._gateway.record(context, key.name, route=path)
        with record, self._body_budget.reserve() as memory:
            body = await read_body(context.request, memory) or b"{}"
            fields_of(body)  # what is not a JSON object gets the gateway's usual 400
            try:
                response = await self._answer(step, key, body, context)
            except HttpError as error:
                raise _with_cause(error) from None
            record.status = response.status
        return response

    async def _answer(
        self, step: str, key: Key, body: Body, context: RequestContext
    ) -> web.StreamResponse:
        if step == "submit":
            refuse_query(context.request)
            # The other routes are under this address, as they are under a worker's own.
            url = f"{context.request.scheme}://{context.request.host}/v1"
            return json_response(
                await self._shown(await self._submit(key, body)) | {"url": url}, 202
            )
        if step == "list":
            refuse_unknown_fields(body, _ListRequest)
            asked = parse_object(body, _ListRequest)
            query = ListQuery(key.name, asked.state, asked.limit, asked.created_before)
            return json_response(await self._link.call(step, query))
        credentials = parse_object(body, Credentials)
        if step == "result":
            await self._link.relay_result(credentials, context)
            return context.response
        return json_response(await self._shown(await self._link.call(step, credentials)))

    async def _submit(self, key: Key, body: Body) -> Answer:
        if not self._link.config.max_jobs:
            raise HttpError(404, "this router takes no jobs, because MAX_JOBS is 0")
        job_request, team = read_job_request(body), self._teams.of(key)
        order = job_request.order(team.name)
        order.shares_room = len(self._keys.team_names) > 1
        if isinstance(checked := await self._link.check(order), HttpError):
            raise checked
        if checked:  # its key names an earlier job
            return checked

        request = self._parser.request(key, team, order.route, job_request.payload)
        admission = self._runs.admit(team, order.route, request.payload.model)
        if team.has_limit:
            claim = claim_tokens(request, self._scheduler.likely_worker(request))
            await self._limiter.refuse_if_hopeless(team, claim)
        # This goes on if the client disconnects, so that the job is stored whole or not at all.
        return await asyncio.shield(self._link.submit(order, admission, job_request.payload))

    async def _shown(self, answer: Answer) -> Answer:
        """Return the service's answer for the client, with the progress that the worker tells."""
        if (internal := answer.pop("internal"))["run"]:
            progress = await self._runs.progress(internal["run"], internal["worker"])
            answer["progress"] = progress or answer["progress"]
        return answer


def _with_cause(error: HttpError) -> HttpError:
    """Give an error the status and the fields that it has at a worker."""
    if error.cause is None:
        return error
    code = error.cause.label if error.status == 503 else None  # no worker is at fault
    shown = HttpError(error.status, str(error), error.headers, code=code)
    fields = {"fields": error.fields} if error.fields else {}
    shown.details = {"cause": error.cause.label, **fields, **error.details}
    return shown
