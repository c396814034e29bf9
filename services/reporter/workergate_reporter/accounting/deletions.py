"""Settled requests on their way to /delete_requests/. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from workergate.bus.events import Closed, Kind, Outcome
from workergate.vast.wire import MAX_DELETIONS_PER_POST, OLD_PROTOCOL, DeleteRequests, Deletion

_STATUS = {
    Outcome.SERVED: "Success",
    Outcome.CALLER_ERROR: "Success",
    Outcome.CANCELLED: "Cancelled",
    Outcome.ERROR: "Error",
    Outcome.REJECTED: "Rejected",
}
_FAILURES = frozenset({Outcome.ERROR, Outcome.REJECTED})
_REFUSALS_ALLOWED = 30


class Chunk(NamedTuple):
    """Stored and acknowledged as one. It fits in a post, and holds successes or failures only."""

    id: bytes
    ends: list[Closed]
    refusals: int | None = None  # set once it was part of a refused post; it then goes alone

    @property
    def success(self) -> bool:
        return self.ends[0].outcome not in _FAILURES


def split_into_chunks(settled: list[Closed]) -> Iterator[list[Closed]]:
    successes: list[Closed] = []
    failures: list[Closed] = []
    for end in settled:
        if end.kind is not Kind.IN_SESSION and end.request_idx is not None:
            (failures if end.outcome in _FAILURES else successes).append(end)
    for ends in (successes, failures):
        for start in range(0, len(ends), MAX_DELETIONS_PER_POST):
            yield ends[start : start + MAX_DELETIONS_PER_POST]


def group_into_posts(chunks: list[Chunk], version: str) -> Iterator[list[Chunk]]:
    one_flag_a_post = version == OLD_PROTOCOL
    post: list[Chunk] = []
    for chunk in sorted(chunks, key=lambda each: one_flag_a_post and each.success):
        too_many = sum(len(each.ends) for each in (*post, chunk)) > MAX_DELETIONS_PER_POST
        alone = any(each.refusals is not None for each in (*post, chunk))
        if post and (too_many or alone or (one_flag_a_post and chunk.success != post[0].success)):
            yield post
            post = []
        post.append(chunk)
    if post:
        yield post


def after_refusal(post: list[Chunk], counts: int) -> list[Chunk]:
    """What to send in its place: halves, until the culprit is alone, and in the end nothing.

    `counts` is how much this refusal weighs against a request that is alone.
    """
    ends = [end for chunk in post for end in chunk.ends]
    if len(ends) > 1:
        halves = ends[: len(ends) // 2], ends[len(ends) // 2 :]
        return [Chunk(b"", part, 0) for half in halves for part in split_into_chunks(half)]
    refusals = (post[0].refusals or 0) + counts
    return [Chunk(b"", ends, refusals)] if refusals < _REFUSALS_ALLOWED else []


def post_body(post: list[Chunk], version: str, worker_id: int, mtoken: str) -> DeleteRequests:
    body = DeleteRequests(worker_id=worker_id, mtoken=mtoken)
    requests = [
        Deletion(
            end.request_idx,
            end.outcome not in _FAILURES,
            _STATUS[end.outcome],
            end.entered_at,
            end.started_at,
            end.completed_at,
        )
        for chunk in post
        for end in chunk.ends
        if end.request_idx is not None
    ]
    if version == OLD_PROTOCOL:
        body.request_idxs, body.success = [each.request_idx for each in requests], post[0].success
    else:
        body.requests = requests
    return body
