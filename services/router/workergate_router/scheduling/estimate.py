"""A request is placed by the workload that its worker has learned to expect.

Its token limit only caps that, because most clients ask for far more than they get.
"""

from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD
from workergate.payloads.request_size import count_prompts_and_answers
from workergate.vast.extensions import Offer, OfferedRoute
from workergate_router.request import Payload

_FIRST_ANSWER_TOKENS = 500  # until the worker has learned better
_LONGEST_PROMPT_TOKENS = 8192  # the rest of a larger body is most likely files


def estimate(payload: Payload, route: OfferedRoute, offer: Offer) -> tuple[float, int]:
    """Return the request's workload, and the number of answers that the engine decodes for it."""
    rates, (_, answers) = offer.token_rates, count_prompts_and_answers(payload.fields, route)
    answer = rates.per_answer or _FIRST_ANSWER_TOKENS
    if (limit := payload.token_limit(route)) and limit < answer:
        answer = limit
    prompt = min(len(payload.body) * rates.per_byte, _LONGEST_PROMPT_TOKENS) if route.prompt else 0
    return answers * answer + prompt * PROMPT_TOKEN_WORKLOAD, int(answers)
