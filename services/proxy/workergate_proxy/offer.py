"""This module builds the offer, which tells a router what this worker serves."""

import contextlib
from collections.abc import Callable, Iterable

import msgspec
from aiohttp import web
from msgspec.structs import astuple

from workergate.bus.signals import EngineState
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.payloads.reply_stats import TokenRates
from workergate.profiles.routes import LoadedRoute
from workergate.profiles.schema import Tokens
from workergate.runtime.http_server import json_response
from workergate.vast.extensions import Bulletin, Offer, OfferedRoute, OfferQuery, Prices
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import longest_wait_s
from workergate_proxy.metering.learned import Learned
from workergate_proxy.tickets.verifier import Verifier

_MOST_QUERY_BYTES = 1_000_000


async def serve_offer(
    offer: Callable[[], Offer],
    verifier: Verifier,
    readiness: Readiness,
    body_budget: BodyBudget,
    context: RequestContext,
) -> web.Response:
    """Answer a gateway that has a ticket from Vast. Its request, which follows, is accounted."""
    with body_budget.reserve() as reservation:
        envelope, ticket = verifier.parse(await reservation.read(context.request), context)
        nonce = await verifier.verify(envelope, ticket, context)
    if nonce is not None:  # a gateway that has the offer sends its ticket several times
        raise HttpError(Cause.UNSUPPORTED, "the offer needs a ticket that can be reused")
    if verifier.public_key.is_vast_key and len(envelope.payload) <= _MOST_QUERY_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            query = msgspec.json.decode(envelope.payload, type=OfferQuery)
            verifier.public_key.bulletin = Bulletin(shares=query.shares)
    if not readiness.is_ready:
        raise readiness.refusal()
    return json_response(offer())


def build_offer(
    routes: tuple[OfferedRoute, ...],
    engine: EngineState | None,
    learned: Learned | None,
    concurrency: int | None,
    *,
    decides_turns: bool = False,
    spare_slots: int = 0,
) -> Offer:
    rates = learned.token_rates if learned else TokenRates()
    return Offer(
        models=engine.models if engine else (),
        routes=routes,
        token_rates=TokenRates(*(_rounded(rate, 2) for rate in astuple(rates))),
        prices=_prices(learned) if learned else None,
        concurrency=concurrency,
        reports_usage=True,
        context_lengths=engine.context_lengths if engine else {},
        decides_turns=decides_turns,
        spare_slots=spare_slots,
    )


def offered_routes(
    routes: Iterable[LoadedRoute], slo_ttft_s: float | None
) -> tuple[OfferedRoute, ...]:
    return tuple(_offered_route(route, slo_ttft_s) for route in routes)


def _offered_route(route: LoadedRoute, slo_ttft_s: float | None) -> OfferedRoute:
    tokens = route.spec.tokens or Tokens(prompt=())
    return OfferedRoute(
        path=route.path,
        unwrap=route.spec.unwrap,
        prompt=tokens.prompt,
        headers=route.spec.headers,
        repeatable=route.spec.repeatable,
        stoppable=route.spec.stops_on_disconnect == "always" or bool(route.spec.cancel),
        has_progress=bool(route.spec.progress),
        takes_slot=route.spec.parallel is not True,
        max_wait_s=0 if slo_ttft_s else longest_wait_s(route.max_queue_time),
        limit=route.tokens.limit if route.tokens else (),
        copies=tokens.copies,
        answers=tokens.answers,
        usage_of_one=tokens.usage_of_one,
        stream_usage=tokens.stream_usage,
    )


def _prices(learned: Learned) -> Prices | None:
    if (prompt_token := learned.costs.prompt_token) is None:
        return None
    answer_token_s = 1 / (learned.costs.score * learned.speed)
    return Prices(
        prompt_token_s=_rounded(prompt_token * answer_token_s, 3),
        answer_token_s=_rounded(answer_token_s, 3),
        uncached_share=_rounded(learned.prefilled_share.value, 3),
        trusts_zero_cached=learned.trust_zero_cached_for > 0,
    )


def _rounded(number: float, digits: int) -> float:
    """Round to significant digits, because each change of the offer causes a report."""
    return float(f"{number:.{digits}g}")
