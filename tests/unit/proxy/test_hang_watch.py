import math

import pytest

from workergate_proxy.backends.hang_watch import HangWatch


def first_error_at(stall_s=None, asked_at=0, serving_from=0, at_work_until=-1):
    watch = HangWatch(stall_s)
    watch.asked_at = asked_at
    for now in range(2000):
        if watch.verdict(now, serving=now > serving_from, at_work=now <= at_work_until):
            return now
    return None


@pytest.mark.parametrize(
    ("situation", "second"),
    [
        ({}, 31),
        ({"asked_at": math.inf}, None),
        ({"at_work_until": 100}, 131),
        ({"at_work_until": math.inf}, 601),
        ({"serving_from": 900}, 931),
        ({"stall_s": 5, "at_work_until": 100}, 6),
        ({"stall_s": 1500}, 1501),
    ],
)
def test_a_blocked_file_gets_longer_only_while_it_works_on_a_counted_request(situation, second):
    assert first_error_at(**situation) == second
