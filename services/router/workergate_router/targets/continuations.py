"""Before a worker continues an answer, a few tiny requests find out whether it really would.

Some engines and templates silently begin a new turn. That shows in the prompt's tokens: one more
word of answer adds exactly one token if the turn stays open, and several if it is closed.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from workergate.payloads.bounded_json import split_object
from workergate.payloads.usage import read_usage
from workergate.vast.extensions import OfferedRoute
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest, Payload
from workergate_router.resuming.answer import Answer
from workergate_router.resuming.prefills import Prefill, is_set
from workergate_router.resuming.responses import ResponsesAnswer
from workergate_router.resuming.seam import Seam
from workergate_router.resuming.stream import ResumableStream
from workergate_router.targets.worker_errors import NOT_STARTED, WorkerError

_ONE_TOKEN = "The"
_MOST_TRIALS_KEPT = 64  # for each worker

# This posts a payload to a route of the worker and returns the reply's body. It raises WorkerError
# or UpstreamError.
Post = Callable[[str, Payload], Awaitable[bytes]]


class Continuation(NamedTuple):
    path: str
    payload: Payload
    seam: Seam


async def prepare_continuation(
    request: GatewayRequest, stream: ResumableStream, worker: Worker, post: Post
) -> Continuation | None:
    """Return the request for the rest of the stream, or None if this worker cannot give it."""
    answer, same_id = stream.answer, {}
    text = answer.text.rstrip()
    # With its id, vLLM stores the response under the name that the client knows.
    if isinstance(answer, ResponsesAnswer) and "id" in answer.identity:
        same_id = {"request_id": answer.identity["id"]}
    if not (prefills := stream.ways_to_continue()):
        again = _payload(request.payload.fields | same_id) if same_id else request.payload
        return Continuation(request.path, again, Seam(whitespace=answer.text))
    offered = {route.path for route in worker.offer.routes}
    for prefill in prefills:
        if prefill.path not in offered:
            continue
        question_tokens = await _trial(prefill, worker, post)
        if question_tokens is None and prefill.needs_trial:
            continue
        # An event may hold several tokens, so the engine is asked to count the text.
        counted = question_tokens and await _count_prompt(prefill, text, post, is_needed=False)
        prefill_tokens = max((counted or 0) - (question_tokens or 0), 0) or answer.text_events
        seam = _seam(request, answer, worker.route(request.path), prefill_tokens)
        fields = prefill.continuation(text, seam.answer_tokens, is_muted=seam.is_muted)
        return Continuation(prefill.path, _payload(fields | same_id), seam)
    return None


def _seam(
    request: GatewayRequest, answer: Answer, route: OfferedRoute, prefill_tokens: int
) -> Seam:
    payload, text = request.payload, answer.text
    limit = payload.token_limit(route) or payload.token_limit(OfferedRoute("")) or math.inf
    tokens = int(min(max(prefill_tokens, answer.text_events), limit))
    has_stopped = answer.is_finished or (
        answer.text_is_closed and not is_set(payload.fields, "tools")
    )
    return Seam(
        prefill_tokens=prefill_tokens,
        answer_tokens=tokens,
        whitespace=text[len(text.rstrip()) :],
        is_muted=has_stopped or tokens >= limit,
        is_at_limit=tokens + answer.blank_events >= limit,
        events_left=limit - tokens - answer.blank_events,
    )


async def _trial(prefill: Prefill, worker: Worker, post: Post) -> int | None:
    """Return the tokens of the probe's bare question, or None if the engine does not continue."""
    key = hash((prefill.path, msgspec.json.encode(prefill.probe(_ONE_TOKEN))))
    if key in worker.trials:
        return worker.trials[key]
    bare = await _count_prompt(prefill, "", post, is_needed=prefill.needs_trial)
    if bare and prefill.needs_trial:
        with_word = await _count_prompt(prefill, _ONE_TOKEN, post, is_needed=True)
        bare = bare if with_word == bare + 1 else None
    if len(worker.trials) >= _MOST_TRIALS_KEPT:
        worker.trials.clear()
    if bare or prefill.needs_trial:  # otherwise the probe may have met an error that passes
        worker.trials[key] = bare
    return bare


async def _count_prompt(prefill: Prefill, text: str, post: Post, *, is_needed: bool) -> int | None:
    """Return the tokens of a probe's prompt, or None if the engine does not take or count it."""
    try:
        return read_usage(await post(prefill.path, _payload(prefill.probe(text)))).prompt
    except WorkerError as error:
        # An engine's 5xx may pass, so it does not show that the engine cannot continue.
        may_pass = error.status in NOT_STARTED or (is_needed and error.status >= 500)
        if may_pass or not error.is_from_engine:
            raise
        return None


def _payload(fields: dict[str, Any]) -> Payload:
    body = msgspec.json.encode(fields)
    return Payload(body, split_object(body), None, None)
