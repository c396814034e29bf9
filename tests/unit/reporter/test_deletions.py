import msgspec
import pytest

from workergate.bus.events import Kind, Opened, Outcome
from workergate_reporter.accounting.deletions import (
    Chunk,
    group_into_posts,
    post_body,
    retries_after_refusal,
    split_into_chunks,
)


def events(count, outcome=Outcome.SERVED, kind=Kind.REQUEST):
    return [Opened(n, kind, n, 10, 1).closed(outcome, 2, 3, 4) for n in range(count)]


def bodies(version, *folds):
    chunks = [
        Chunk(b"", chunk) for consume_events in folds for chunk in split_into_chunks(consume_events)
    ]
    posts = group_into_posts(chunks, version)
    return [msgspec.to_builtins(post_body(post, version, 42, "token")) for post in posts]


@pytest.mark.parametrize(
    ("outcome", "status", "success"),
    [
        (Outcome.SERVED, "Success", True),
        (Outcome.CALLER_ERROR, "Success", True),
        (Outcome.CANCELLED, "Cancelled", True),
        (Outcome.ERROR, "Error", False),
        (Outcome.REJECTED, "Rejected", False),
    ],
)
def test_each_outcome_has_its_wire_form(outcome, status, success):
    times = {"entered_queue_at": 1, "work_started_at": 2, "work_completed_at": 4}
    request = {"request_idx": 0, "success": success, "status": status} | times

    assert bodies("1.1.0", events(1, outcome)) == [
        {"worker_id": 42, "mtoken": "token", "requests": [request]}
    ]


def test_a_post_holds_at_most_a_thousand():
    posts = bodies("1.1.0", events(2400), events(500), events(200, Outcome.ERROR))

    assert [len(post["requests"]) for post in posts] == [1000, 1000, 900, 200]


def test_the_older_protocol_has_one_flag_a_post():
    posts = bodies("0.2.0", events(2) + events(1, Outcome.ERROR), events(1))

    assert [(post["success"], post["request_idxs"]) for post in posts] == [
        (False, [0]),
        (True, [0, 1, 0]),
    ]


def test_requests_inside_a_session_are_not_deleted_singly():
    assert bodies("1.1.0", events(3, kind=Kind.IN_SESSION)) == []


def delivered_despite(refused, count, rounds=200):
    """Return the indexes that are acknowledged, and those that are still queued."""
    queue, delivered, others_pass = [Chunk(b"", events(count))], [], False
    for _ in range(rounds):
        if post := next(group_into_posts(queue, "1.1.0"), None):
            del queue[: len(post)]
            indexes = [event.request_idx for chunk in post for event in chunk.events]
            if passes := not refused & set(indexes):
                delivered += indexes
            else:
                queue += retries_after_refusal(post, 10 * others_pass)
            others_pass = passes
    return sorted(delivered), sorted(event.request_idx for chunk in queue for event in chunk.events)


def test_refused_deletions_are_singled_out():
    assert delivered_despite({3, 700}, 1000)[0] == sorted(set(range(1000)) - {3, 700})


def test_none_is_given_up_while_all_are_refused():
    assert delivered_despite(set(range(5)), 5) == ([], list(range(5)))
