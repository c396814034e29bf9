"""This module builds the offer, which tells the bundled router what this worker serves."""

from collections.abc import Iterable

from msgspec.structs import astuple

from workergate.bus.signals import EngineState
from workergate.payloads.reply_stats import TokenRates
from workergate.profiles.routes import LoadedRoute
from workergate.profiles.schema import Tokens
from workergate.vast.extensions import Offer, OfferedRoute
from workergate_proxy.metering.meter import Meter


def build_offer(
    routes: Iterable[LoadedRoute],
    engine: EngineState | None,
    meter: Meter,
    former_ids: tuple[int, ...],
) -> Offer:
    offered = tuple(map(_offered_route, routes))
    if engine is None:
        return Offer(routes=offered, former_ids=former_ids)
    costs, prompt_byte = engine.costs, None
    rates = meter.learned.token_rates if meter.learned else TokenRates()
    if costs and costs.prompt_token:
        prompt_byte = _rounded(rates.per_byte * costs.prompt_token * meter.score / costs.score)
    return Offer(
        models=engine.models,
        routes=offered,
        prompt_byte=prompt_byte,
        token_rates=TokenRates(*map(_rounded, astuple(rates))),
        slots=max(int(engine.limits.slots), costs.saturating if costs else 1),
        context_lengths=engine.context_lengths,
        former_ids=former_ids,
    )


def _offered_route(route: LoadedRoute) -> OfferedRoute:
    tokens = route.spec.tokens or Tokens(prompt=())
    return OfferedRoute(
        route.path,
        route.spec.unwrap,
        tokens.prompt,
        route.spec.headers,
        tokens.copies,
        tokens.answers,
        tokens.usage_of_one,
    )


def _rounded(number: float) -> float:
    """Round to two significant digits, because each change of the offer causes a report."""
    return float(f"{number:.2g}")
