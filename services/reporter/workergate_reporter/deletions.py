"""Settled requests on their way to /delete_requests/. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from workergate.events import Closed, Kind, Outcome
from workergate.wire import MAX_DELETIONS_PER_POST, OLD_PROTOCOL, DeleteRequests, Deletion

_STATUS = {
    Outcome.SERVED: "Success",
    Outcome.CALLER_ERROR: "Success",
    Outcome.CANCELLED: "Cancelled",
    Outcome.ERROR: "Error",
    Outcome.REJECTED: "Rejected",
}
_FAILURES = frozenset({Outcome.ERROR, Outcome.REJECTED})


class Chunk(NamedTuple):
    """Stored and acknowledged as one. It fits in a post, and holds successes or failures only."""

    id: bytes
    ends: list[Closed]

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
        if post and (too_many or (one_flag_a_post and chunk.success != post[0].success)):
            yield post
            post = []
        post.append(chunk)
    if post:
        yield post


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
