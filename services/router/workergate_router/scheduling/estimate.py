"""A request is placed by the workload that its worker has learned to expect.

Its token limit only caps that, because most clients ask for far more than they get.
"""

from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD
from workergate.payloads.request_size import count_prompts_and_answers
from workergate.profiles.routes import MAX_WORKLOAD
from workergate.vast.extensions import Offer, OfferedRoute
from workergate_router.fleet.worker import PYWORKER_OFFER, Worker, route_in
from workergate_router.request import Payload

_FIRST_ANSWER_TOKENS = 500  # until the worker has learned better
_USUAL_COST = 100  # Vast's default, which suits a route without tokens
_LONGEST_PROMPT_TOKENS = 8192  # the rest of a larger body is most likely files


def estimate(payload: Payload, route: OfferedRoute, offer: Offer) -> tuple[float, int]:
    """Return the request's workload, and the number of answers that the engine decodes for it."""
    rates, (_, answers) = offer.token_rates, count_prompts_and_answers(payload.fields, route)
    answer = rates.per_answer or _FIRST_ANSWER_TOKENS
    if (limit := payload.token_limit(route)) and limit < answer:
        answer = limit
    prompt = min(len(payload.body) * rates.per_byte, _LONGEST_PROMPT_TOKENS) if route.prompt else 0
    return answers * answer + prompt * PROMPT_TOKEN_WORKLOAD, int(answers)


def ticket_cost(path: str, payload: Payload, likely_worker: Worker | None) -> int:
    """Return the `cost` to tell Vast, before it is known which worker the request will get."""
    offer = likely_worker.offer if likely_worker else PYWORKER_OFFER
    if not (route := route_in(offer, path)).prompt:
        return _USUAL_COST
    return max(round(min(estimate(payload, route, offer)[0], MAX_WORKLOAD)), 1)
