import msgspec
import pytest

from workergate.bus.events import ActualWork, Batch, Kind, Opened, Outcome, decode_batch
from workergate_reporter.accounting.ledger import Boot, Ledger


def opened(number, kind=Kind.REQUEST, workload=10.0):
    return Opened(number, kind, request_idx=7, workload=workload, entered_at=1.0)


def closed(entry, outcome=Outcome.SERVED):
    return entry.closed(outcome, 2.0, 3.0, 4.0)


def settled(entry, workload):
    return msgspec.structs.replace(closed(entry), actual_work=ActualWork(workload))


def ledger_after(*batches):
    ledger = Ledger()
    for sequence, batch in enumerate(batches, 1):
        ledger.apply((1, sequence), batch, now=5.0)
    return ledger


@pytest.mark.parametrize(
    ("outcome", "new", "served", "rejected"),
    [
        (Outcome.SERVED, 10, 10, 0),
        (Outcome.CALLER_ERROR, 0, 0, 0),
        (Outcome.ERROR, 10, 0, 0),
        (Outcome.CANCELLED, 0, 0, 0),
        (Outcome.REJECTED, 0, 0, 10),
    ],
)
def test_each_outcome_counts_where_it_should(outcome, new, served, rejected):
    counters = ledger_after(Batch(closed=[closed(opened(1), outcome)])).begin_report(now=9)

    assert (counters.new_load, counters.served, counters.rejected) == (new, served, rejected)


def test_taking_back_load_that_was_reported_already_never_goes_below_zero():
    ledger = ledger_after(Batch([opened(1)]))
    ledger.begin_report(now=9)
    ledger.acknowledge_report()

    ledger.apply((1, 2), Batch(closed=[closed(opened(1), Outcome.CANCELLED)]), now=5)

    assert ledger.begin_report(now=9).new_load == 0


def test_requests_with_the_same_index_are_still_two():
    assert ledger_after(Batch([opened(1), opened(2)])).load == 20


def test_a_request_in_a_session_is_new_load_but_the_session_is_the_load():
    ledger = ledger_after(Batch([opened(1, Kind.SESSION, 250), opened(2, Kind.IN_SESSION)]))

    assert (ledger.load, ledger.begin_report(now=9).new_load, ledger.boot.received) == (250, 260, 1)


def test_fractions_leave_no_load_behind():
    entries = [opened(n, workload=0.1 * n) for n in range(1, 50)]

    assert ledger_after(Batch(entries), Batch(closed=[closed(each) for each in entries])).load == 0


def test_a_restarted_proxy_is_heard_even_if_the_clock_went_back():
    ledger = Ledger(last_entry=(900, 4), open={1: opened(1)})

    (end,) = ledger.apply((100, 1), Batch(complete=True), now=5)

    assert (end.id, end.outcome, end.completed_at) == (1, Outcome.ERROR, 5)


def test_the_backlog_of_an_earlier_boot_is_load_but_was_not_received_in_this_one():
    ledger = Ledger(boot=Boot(began_at=100))

    ledger.apply((1, 1), Batch(closed=[closed(opened(1))]), now=101)

    assert (ledger.begin_report(now=9).served, ledger.boot.received) == (10, 0)


def test_a_batch_stored_in_format_1_still_opens():
    stored = [[[1, 1, 7, 250.0, 1.0]], [[2, 0, None, 10.0, 1.0, 3, 2.0, 0.0, 4.0]], True]

    batch = msgspec.msgpack.decode(msgspec.msgpack.encode(stored), type=Batch)

    end = Opened(2, Kind.REQUEST, None, 10, 1).closed(Outcome.CANCELLED, 2, 0, 4)
    assert batch == Batch([opened(1, Kind.SESSION, 250)], [end], complete=True)


def test_a_request_that_the_engine_soon_refuses_is_never_reported_as_new_load():
    refused, served = opened(1, workload=1e6), opened(2)
    ledger = ledger_after(Batch([refused, served]))
    assert ledger.begin_report(now=1.5).new_load == 0
    ledger.acknowledge_report()

    ledger.apply((1, 2), Batch(closed=[closed(refused, Outcome.CALLER_ERROR)]), now=1.6)

    assert ledger.begin_report(now=2.5).new_load == 10


def test_a_request_that_is_turned_away_after_waiting_is_rejected_load_and_not_new():
    turned_away = closed(opened(1), Outcome.REJECTED)

    counters = ledger_after(Batch([opened(1)]), Batch(closed=[turned_away])).begin_report(now=9)

    assert (counters.new_load, counters.rejected) == (0, 10)


def test_an_event_of_an_unknown_kind_costs_only_itself():
    unknown_kind, unknown_outcome = [1, 9, 7, 1.0, 1.0], [2, 0, 7, 10.0, 1.0, 9, 2.0, 0.0, 4.0]
    stored = [[unknown_kind, opened(3)], [unknown_outcome, closed(opened(4))], False]

    batch, is_whole = decode_batch(msgspec.msgpack.encode(stored))

    assert (batch.opened, is_whole) == ([opened(3)], False)
    assert [(end.id, end.outcome) for end in batch.closed] == [
        (2, Outcome.ERROR),
        (4, Outcome.SERVED),
    ]
    assert decode_batch(b"\xc1") == (None, False)


@pytest.mark.parametrize(("later", "new_load"), [(10, 7), (100, 10)])
def test_an_overestimate_comes_off_the_next_reports_but_not_off_much_later_ones(later, new_load):
    ledger = ledger_after(Batch([opened(1)]))
    ledger.begin_report(now=4)
    ledger.acknowledge_report()

    ledger.apply((1, 2), Batch(closed=[settled(opened(1), 7)]), 5)
    counters = ledger.begin_report(now=6)
    assert (counters.new_load, counters.served) == (0, 7)
    ledger.acknowledge_report()
    ledger.apply((1, 3), Batch([opened(2)]), now=later)

    assert ledger.begin_report(now=later).new_load == new_load


def test_growth_is_booked_once_however_often_it_is_announced():
    grown = opened(1, workload=25.0)
    ledger = ledger_after(Batch([opened(1)]), Batch([grown]), Batch([grown], complete=True))
    assert (ledger.load, ledger.boot.received) == (25, 1)

    ledger.apply((1, 9), Batch(closed=[settled(grown, 30)]), 5)

    assert ledger.begin_report(now=9).new_load == 30


def test_a_job_outlasts_a_dead_proxy_and_is_settled_by_the_next():
    job = opened(2, Kind.JOB)
    ledger = ledger_after(Batch([opened(1), job]))

    assert [end.id for end in ledger.close_abandoned(Outcome.ERROR, now=6)] == [1]
    assert [end.id for end in ledger.apply((2, 1), Batch(closed=[closed(job)]), now=7)] == [2]


@pytest.mark.parametrize("outcome", Outcome)
def test_a_spare_request_is_no_load_however_it_ends(outcome):
    live, spare = opened(1), opened(2, Kind.SPARE)
    ledger = ledger_after(Batch([live, spare]), Batch([opened(2, Kind.SPARE, workload=50)]))
    assert ledger.working == [live]

    assert ledger.apply((1, 9), Batch(closed=[closed(spare, outcome)]), now=5)

    counters = ledger.begin_report(now=9)
    assert (counters.new_load, counters.served, counters.rejected) == (10, 0, 0)
    assert ledger.boot.received == len(ledger.open) == 1
