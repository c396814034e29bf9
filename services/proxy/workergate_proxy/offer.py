"""What this worker serves, as the bundled router is told."""

from collections.abc import Iterable

from workergate.bus.signals import EngineState
from workergate.profiles.routes import LoadedRoute
from workergate.vast.additions import Offer, OfferedRoute


def offer_of(
    routes: Iterable[LoadedRoute], engine: EngineState | None, former_ids: tuple[int, ...]
) -> Offer:
    offered = tuple(
        OfferedRoute(
            each.path,
            each.spec.unwrap,
            each.spec.tokens.prompt if each.spec.tokens else (),
            each.spec.headers,
        )
        for each in routes
    )
    if engine is None:
        return Offer(routes=offered, former_ids=former_ids)
    costs = engine.costs
    prompt_token = costs.prompt_token if costs else None
    return Offer(
        models=engine.models,
        routes=offered,
        prompt_byte=prompt_token * costs.tokens_per_byte if costs and prompt_token else None,
        slots=max(int(engine.limits.slots), costs.saturating if costs else 1),
        context_lengths=engine.context_lengths,
        former_ids=former_ids,
    )
