"""This module shares scores between identical workers, through the routers."""

import asyncio
import hashlib

import aiohttp
import msgspec
from msgspec.structs import replace

from workergate.profiles.schema import Profile
from workergate.runtime.http_client import control_plane_connector
from workergate.settings import Settings
from workergate.settings.keys import master_token
from workergate.vast.extensions import SharedScore
from workergate_bencher.engine.setup import Setup
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_bencher.measure.report import FORMAT_VERSION, Report
from workergate_bencher.score.files import is_as_measured

_TIMEOUT = aiohttp.ClientTimeout(total=3)


async def exchange_score(
    own: Report | None, model: str, setup: Setup, profile: Profile, settings: Settings
) -> Report | None:
    """Offer this worker's score, and return the newest report for its group and fingerprint."""
    current = replace(
        fingerprint(profile, settings), model=model, engine=dict(sorted(setup.items()))
    )
    identity = FORMAT_VERSION, settings.score_group, settings.workload_mode, current
    offer = SharedScore(likeness=hashlib.sha256(msgspec.json.encode(identity)).hexdigest())
    # A first score is not offered, because the others would take it for the newest.
    if own and not own.is_first and is_as_measured(own, settings.state_dir):
        offer = replace(
            offer, measured_at=own.measured_at, report=msgspec.json.encode(own).decode()
        )
    body = msgspec.structs.asdict(offer) | {"mtoken": master_token(settings)}

    async def ask(address: str) -> Report | None:
        try:
            async with http.post(f"{address}/scores/", json=body, allow_redirects=False) as reply:
                known = msgspec.json.decode(await reply.read(), type=SharedScore)
            return msgspec.json.decode(known.report, type=Report)
        except (aiohttp.ClientError, asyncio.TimeoutError, ValueError):
            # The reporter already logs an unreachable router, and the worker can measure for
            # itself.
            return None

    connector = control_plane_connector(settings.router_trust)
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as http:
        reports = await asyncio.gather(*map(ask, settings.report_addr))
    return max(filter(None, reports), key=lambda report: report.measured_at, default=None)
