import math

import pytest

from workergate_proxy.backends.hang_watch import HangWatch


def first_error_at(stall_s=None, pinged_at=0, serving_from=0, working_until=-1):
    watch = HangWatch(stall_s)
    watch.pinged_at = pinged_at
    for now in range(2000):
        if watch.hang_error(now, serving=now > serving_from, is_working=now <= working_until):
            return now
    return None


@pytest.mark.parametrize(
    ("situation", "second"),
    [
        ({}, 31),
        ({"pinged_at": math.inf}, None),
        ({"working_until": 100}, 131),
        ({"working_until": math.inf}, 601),
        ({"serving_from": 900}, 931),
        ({"stall_s": 5, "working_until": 100}, 6),
        ({"stall_s": 1500}, 1501),
    ],
)
def test_a_blocked_file_gets_longer_only_while_it_works_on_a_counted_request(situation, second):
    assert first_error_at(**situation) == second
