"""These pure rules group settled requests into posts to /delete_requests/.

A deletion tells the control plane that a request has ended.
"""

from collections.abc import Iterator
from typing import NamedTuple

from workergate.bus.events import Closed, Outcome
from workergate.vast.wire import MAX_DELETIONS_PER_POST, OLD_PROTOCOL, DeleteRequests, Deletion
from workergate_reporter.accounting.ledger import UNREPORTED

_STATUS = {
    Outcome.SERVED: "Success",
    Outcome.CALLER_ERROR: "Success",
    Outcome.CANCELLED: "Cancelled",
    Outcome.ERROR: "Error",
    Outcome.REJECTED: "Rejected",
}
_FAILURES = frozenset({Outcome.ERROR, Outcome.REJECTED})
# A request is dead-lettered once the weights of its refusals add up to this.
_MAX_REFUSAL_WEIGHT = 30


class Chunk(NamedTuple):
    """A chunk is a group of deletions that is stored and acknowledged as a unit.

    It fits in one post, and holds either only successes or only failures.
    """

    id: bytes
    events: list[Closed]
    # This is set once its requests were in a refused post. The chunk is then posted alone.
    refusals: int | None = None

    @property
    def success(self) -> bool:
        return self.events[0].outcome not in _FAILURES


def split_into_chunks(settled: list[Closed]) -> Iterator[list[Closed]]:
    """Split settled requests into chunks, leaving out those unknown to the control plane."""
    successes: list[Closed] = []
    failures: list[Closed] = []
    for event in settled:
        if event.kind not in UNREPORTED and event.request_idx is not None:
            (failures if event.outcome in _FAILURES else successes).append(event)
    for events in (successes, failures):
        for start in range(0, len(events), MAX_DELETIONS_PER_POST):
            yield events[start : start + MAX_DELETIONS_PER_POST]


def group_into_posts(chunks: list[Chunk], version: str) -> Iterator[list[Chunk]]:
    """Combine chunks into posts. The old protocol cannot mix successes and failures in one."""
    separate_failures = version == OLD_PROTOCOL
    post: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda each: separate_failures and each.success):
        too_many = sum(len(each.events) for each in (*post, chunk)) > MAX_DELETIONS_PER_POST
        alone = any(each.refusals is not None for each in (*post, chunk))
        if post and (too_many or alone or (separate_failures and chunk.success != post[0].success)):
            yield post
            post = []
        post.append(chunk)
    if post:
        yield post


def retries_after_refusal(post: list[Chunk], weight: int) -> list[Chunk]:
    """Return the chunks to send in place of a refused post.

    The post is halved until the request that causes the refusal is alone. Each further refusal adds
    `weight` to that request's count, and at the limit nothing is returned.
    """
    events = [event for chunk in post for event in chunk.events]
    if len(events) > 1:
        halves = events[: len(events) // 2], events[len(events) // 2 :]
        return [Chunk(b"", part, 0) for half in halves for part in split_into_chunks(half)]
    refusals = (post[0].refusals or 0) + weight
    return [Chunk(b"", events, refusals)] if refusals < _MAX_REFUSAL_WEIGHT else []


def post_body(post: list[Chunk], version: str, worker_id: int, mtoken: str) -> DeleteRequests:
    body = DeleteRequests(worker_id=worker_id, mtoken=mtoken)
    requests = [
        Deletion(
            event.request_idx,
            event.outcome not in _FAILURES,
            _STATUS[event.outcome],
            event.entered_at,
            event.started_at,
            event.completed_at,
        )
        for chunk in post
        for event in chunk.events
        if event.request_idx is not None
    ]
    if version == OLD_PROTOCOL:
        body.request_idxs, body.success = [each.request_idx for each in requests], post[0].success
    else:
        body.requests = requests
    return body
