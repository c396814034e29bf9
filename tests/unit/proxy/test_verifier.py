"""These tests send forged and valid tickets through the dispatcher to the verifier."""

import asyncio
import json
from types import SimpleNamespace

from aiohttp import web
from multidict import CIMultiDict

from tests.support.control_plane import StandInControlPlane
from tests.support.waiting import until
from workergate.http.dispatch import Dispatcher
from workergate.settings import read_settings
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.errors import ErrorReplies
from workergate_proxy.tickets import auth_failures
from workergate_proxy.tickets.replay import ReplayCache
from workergate_proxy.tickets.verifier import Verifier


def request(ticket, address, connection=None):
    fresh = SimpleNamespace(
        is_over_limit=False, last_signature_was_valid=False, begin_request=list, end_request=list
    )
    body = json.dumps({"auth_data": ticket, "payload": {}}).encode()
    return SimpleNamespace(
        headers=CIMultiDict(),
        method="POST",
        raw_path="/",
        remote=address,
        protocol=connection or fresh,
        body=body,
    )


async def test_a_forgery_waits_for_its_answer_and_no_valid_ticket_waits_behind_it(monkeypatch):
    monkeypatch.setattr(auth_failures, "_DELAY_FACTOR", 10**7)
    async with StandInControlPlane() as plane:
        settings = read_settings({"REPORT_ADDR": plane.url, "MASTER_TOKEN": "token"})
        verifier, refusals = Verifier(settings, Readiness(), ReplayCache()), ErrorReplies()
        await verifier.public_key.fetch_until_it_works(print)

        async def serve(client):
            await verifier.verify(*verifier.parse(client.request.body, client), client)
            return web.Response()

        def valid():
            return plane.ticket(settings.worker_url, full=True)

        dispatch, known = (
            Dispatcher("worker", serve, refusals.render),
            request(valid(), "a"),
        )
        forged = asyncio.create_task(dispatch(request(valid() | {"cost": 1}, "a")))
        await until(lambda: refusals.counts["bad_ticket"])

        assert (await dispatch(known)).status == 200
        assert not forged.done()

        forged.cancel()
        await asyncio.wait([forged])
        later = request(valid(), "a"), request(valid(), "a", known.protocol), request(valid(), "b")

        assert [(await dispatch(each)).status for each in later] == [429, 200, 200]
