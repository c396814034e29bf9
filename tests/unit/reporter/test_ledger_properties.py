"""These tests run the real journal and ledger through any order of events and crashes.

A list stands in for the Redis stream.
"""

import collections
import itertools

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from workergate.bus.events import Kind, Outcome
from workergate_proxy.accounting.journal import Journal
from workergate_reporter.accounting.ledger import Ledger, LoadCounters

workloads = st.integers(0, 1000)
endings = st.sampled_from([each for each in Outcome if each is not Outcome.REJECTED])


class Books(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.epoch = 0
        self.stream = []
        self.flushed = {}  # the last event of each request that has reached Redis
        self.saved = msgspec.msgpack.encode(Ledger())
        self.deleted = []
        self.acknowledged = LoadCounters()
        self.restart_proxy()
        self.restart_reporter()

    @rule()
    def restart_proxy(self):
        self.epoch += 1
        self.sequence = itertools.count(1)
        self.journal = Journal(self.epoch * 10_000)
        self.running = []
        self.flush(complete=True)

    @rule(kind=st.sampled_from(Kind), workload=workloads)
    def admit(self, kind, workload):
        self.running.append(self.journal.open(kind, 7, workload, now=1))

    @rule(workload=workloads)
    def reject(self, workload):
        entry = self.journal.open(Kind.REQUEST, 7, workload, now=1)
        self.journal.close(entry, Outcome.REJECTED, 0, 0, now=0)

    @precondition(lambda self: self.running)
    @rule(choice=st.integers(0), outcome=endings)
    def end(self, choice, outcome):
        self.journal.close(self.running.pop(choice % len(self.running)), outcome, 1, 1, now=2)

    @rule(complete=st.booleans())
    def flush(self, complete):
        batch = self.journal.take_batch(complete=complete)
        self.flushed |= {event.id: event for event in (*batch.opened, *batch.closed)}
        self.last_entry = (self.epoch, next(self.sequence)), batch
        self.stream.append(self.last_entry)

    @rule()
    def repeat_the_last_batch(self):
        self.stream.append(self.last_entry)

    @rule()
    def restart_reporter(self):
        self.ledger = msgspec.msgpack.decode(self.saved, type=Ledger)
        self.folded, self.settled, self.in_flight = 0, [], None

    @rule(count=st.integers(1, 4))
    def consume_events(self, count):
        for entry_id, batch in self.stream[self.folded : self.folded + count]:
            self.settled += self.ledger.apply(entry_id, batch, now=3)
            self.folded += 1

    @precondition(lambda self: self.folded == len(self.stream))
    @rule()
    def proxy_falls_silent(self):
        self.settled += self.ledger.close_abandoned(Outcome.ERROR, now=3)

    @rule()
    def save(self):
        self.saved = msgspec.msgpack.encode(self.ledger)
        self.deleted += self.settled
        del self.stream[: self.folded]
        self.folded, self.settled = 0, []

    @rule()
    def send_report(self):
        self.in_flight = self.ledger.begin_report(now=9)  # Any earlier report has failed.

    @precondition(lambda self: self.in_flight)
    @rule()
    def acknowledge(self):
        self.ledger.acknowledge_report()
        self.acknowledged, self.in_flight = self.acknowledged.plus(self.in_flight), None
        self.save()

    @invariant()
    def nothing_is_settled_twice(self):
        assert max(collections.Counter(end.id for end in self.deleted).values(), default=1) == 1

    def teardown(self):
        while self.running:
            self.end(0, Outcome.SERVED)
        self.flush(complete=False)
        self.consume_events(len(self.stream))
        self.send_report()
        self.acknowledge()

        def total(*outcomes):
            demand = (end for end in self.deleted if end.kind is not Kind.SPARE)
            return sum(end.workload for end in demand if end.outcome in outcomes)

        assert (self.ledger.open, self.ledger.given_up, self.journal.load) == ({}, set(), 0)
        assert sorted(end.id for end in self.deleted) == sorted(self.flushed)
        assert all(
            end.outcome is Outcome.ERROR or end == self.flushed[end.id] for end in self.deleted
        )
        assert self.acknowledged == LoadCounters(
            admitted=total(*set(Outcome) - {Outcome.REJECTED}),
            cancelled=total(Outcome.CANCELLED, Outcome.CALLER_ERROR),
            rejected=total(Outcome.REJECTED),
            served=total(Outcome.SERVED),
        )


TestBooksBalanceUnderAnyInterleaving = Books.TestCase
TestBooksBalanceUnderAnyInterleaving.settings = settings(max_examples=150, stateful_step_count=40)
