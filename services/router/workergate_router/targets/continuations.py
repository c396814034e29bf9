"""Before a worker continues an answer, a few tiny requests find out whether it really would.

Some engines and templates silently begin a new turn. That shows in the prompt's tokens: one more
word of answer adds exactly one token if the turn stays open, and several if it is closed.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from workergate.payloads.bounded_json import split_object
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest, Payload
from workergate_router.resuming.prefills import Prefill
from workergate_router.resuming.responses import ResponsesAnswer
from workergate_router.resuming.seam import Seam
from workergate_router.resuming.stream import ResumableStream

_ONE_TOKEN = "The"
_MOST_TRIALS_KEPT = 64  # for each worker

# This sends a payload to a route of the worker, and returns its prompt's tokens if they are stated.
CountPrompt = Callable[[str, Payload], Awaitable[int | None]]


class Continuation(NamedTuple):
    path: str
    payload: Payload
    seam: Seam


async def prepare_continuation(
    request: GatewayRequest, stream: ResumableStream, worker: Worker, count: CountPrompt
) -> Continuation | None:
    """Return the request for the rest of the stream, or None if this worker cannot give it."""
    answer = stream.answer
    text = answer.text.rstrip()
    whitespace = answer.text[len(text) :]
    # With its id, vLLM stores the response under the name that the client knows.
    same_id = {}
    if isinstance(answer, ResponsesAnswer) and "id" in answer.identity:
        same_id = {"request_id": answer.identity["id"]}
    if not (prefills := stream.ways_to_continue()):
        again = _payload(request.payload.fields | same_id) if same_id else request.payload
        return Continuation(request.path, again, Seam(whitespace=whitespace))
    for prefill in prefills:
        if not any(route.path == prefill.path for route in worker.offer.routes):
            continue
        if (
            question_tokens := await _trial(prefill, worker, count)
        ) is None and prefill.needs_trial:
            continue
        # An event may hold several tokens, so the engine is asked to count the text.
        prefill_tokens = answer.text_events
        if question_tokens and (
            counted := await count(prefill.path, _payload(prefill.probe(text)))
        ):
            prefill_tokens = max(counted - question_tokens, 0) or prefill_tokens
        tokens = max(prefill_tokens, answer.text_events)
        limit = request.payload.token_limit(worker.route(request.path))
        is_muted = answer.is_finished or (limit is not None and tokens >= limit)
        seam = Seam(prefill_tokens, int(min(tokens, limit or tokens)), whitespace, is_muted)
        payload = _payload(prefill.continuation(text, tokens, is_muted=is_muted) | same_id)
        return Continuation(prefill.path, payload, seam)
    return None


async def _trial(prefill: Prefill, worker: Worker, count: CountPrompt) -> int | None:
    """Return the tokens of the probe's bare question, or None if the engine does not continue."""
    begun = _payload(prefill.probe(_ONE_TOKEN))
    if (key := hash((prefill.path, bytes(begun.body)))) in worker.trials:
        return worker.trials[key]
    bare = await count(prefill.path, _payload(prefill.probe("")))
    if bare is None or not prefill.needs_trial:
        return bare
    if (with_word := await count(prefill.path, begun)) is None:
        return None  # an error may pass, so it is not remembered
    if len(worker.trials) >= _MOST_TRIALS_KEPT:
        worker.trials.clear()
    worker.trials[key] = bare if with_word == bare + 1 else None
    return worker.trials[key]


def _payload(fields: dict[str, Any]) -> Payload:
    body = msgspec.json.encode(fields)
    return Payload(body, split_object(body), None, None)
