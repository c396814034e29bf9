"""The ledger's running totals of what teams have used."""

import msgspec

from workergate.bus.events import Batch, Bill, Kind, Opened, Outcome
from workergate.vast.usage import UsageRow
from workergate_reporter.accounting.ledger import Ledger

DAY_S = 86_400


def entry(number):
    return Opened(number, Kind.REQUEST, request_idx=7, workload=10, entered_at=1)


def billed(number, day=0):
    event = entry(number).closed(Outcome.SERVED, 2, 3, 4 + day * DAY_S)
    event.bill = Bill("red", "m", 0.5, input_tokens=7, cached_tokens=2, output_tokens=5)
    return Batch(closed=[event])


def requests_by_day(ledger):
    return {row.day: row.requests for row in ledger.usage.report().rows}


def test_a_replayed_batch_is_billed_once_across_a_restart():
    ledger = Ledger()
    ledger.apply((1, 1), billed(1), now=5)
    source = ledger.usage.source
    ledger = msgspec.msgpack.decode(msgspec.msgpack.encode(ledger), type=Ledger)

    ledger.apply((1, 1), billed(1), now=5)
    ledger.apply((1, 2), billed(2), now=5)

    assert ledger.usage.report().source == source
    assert ledger.usage.report().rows == (UsageRow("1970-01-01", "red", "m", 2, 14, 4, 10, 1.0),)


def test_a_ledger_that_was_never_saved_reports_the_same_source_and_a_lost_one_another():
    unsaved, again, later = Ledger(), Ledger(), Ledger()
    for ledger, number in ((unsaved, 1), (again, 1), (later, 2)):
        ledger.apply((1, number), billed(number), now=5)

    assert unsaved.usage.source == again.usage.source != later.usage.source


def test_a_request_that_was_given_up_is_billed_when_its_end_arrives():
    ledger = Ledger()
    ledger.apply((1, 1), Batch([entry(1)]), now=5)
    ledger.close_abandoned(Outcome.ERROR, now=6)
    assert ledger.usage.report() is None

    ledger.apply((1, 2), billed(1), now=7)

    assert requests_by_day(ledger) == {"1970-01-01": 1}


def test_an_old_row_is_dropped_only_when_a_router_has_all_of_it_and_never_starts_again():
    ledger, now = Ledger(), 2.5 * DAY_S
    ledger.apply((1, 1), billed(1), now)
    ledger.apply((1, 2), billed(2, day=1), now)
    on_its_way = ledger.usage.report()
    ledger.apply((1, 3), billed(3), now)

    ledger.usage.acknowledge(on_its_way, now)
    assert requests_by_day(ledger) == {"1970-01-01": 2, "1970-01-02": 1}

    ledger.usage.acknowledge(ledger.usage.report(), now)
    ledger.apply((1, 4), billed(4), now)
    assert requests_by_day(ledger) == {"1970-01-02": 2}
