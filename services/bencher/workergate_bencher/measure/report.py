"""A benchmark's report is the format of `.has_benchmark.json` and of `workergate bench`'s JSON."""

from msgspec import Struct, field

from workergate.bus.signals import Costs, CurvePoint, Limits

FORMAT_VERSION = 1
# A benchmark that ran out of time is repeated with these multiples of BENCHMARK_SECONDS.
FURTHER_BUDGETS = (4, 16)
# Stored notes begin with these words, so they must not change.
OUT_OF_TIME = "the time ran out"


class Percentiles(Struct, frozen=True):
    p50: float
    p95: float


class Step(Struct, frozen=True, kw_only=True):
    """A step is the measurement at one concurrency. A missing number is None, never zero."""

    concurrency: int
    scale: float = 1  # Below 1, the requests were shortened to fit the time.
    seconds: float
    successes: int
    failures: int = 0
    first_failure: str = ""
    throughput: float  # workload a second
    load: float  # workload in flight
    # This many prompt tokens were prefilled for each unit of throughput.
    prompt_tokens_each: float | None = None
    prompt_length: float | None = None  # prompt tokens prefilled for each request
    ttft_s: Percentiles | None = None  # the time to the first token
    between_tokens_s: Percentiles | None = None  # the time between a stream's chunks
    duration_s: Percentiles | None = None
    writing: int | None = None  # the most streams that got tokens at the same time
    # These three are the highest readings of the engine's metrics during the step.
    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    no_metrics: str = ""  # why the three above are all missing


class FullLength(Struct, frozen=True, kw_only=True):
    """This is the engine's speed on requests of full length, estimated without sending one."""

    concurrency: int
    context: float  # the mean number of tokens before a token of such a request's answer
    timed_context: float
    writing: float  # the decode workload a second at `context`, without any prefill
    reading_s: float  # the engine's time to prefill such a request's prompt
    is_cut_off: bool = False  # The timed contexts were too short to extrapolate to `context`.


class Fingerprint(Struct, frozen=True, kw_only=True):
    """A fingerprint holds everything that a score depends on."""

    model: str
    profile: str
    gpus: tuple[str, ...]
    mode: str
    max_concurrency: int | None
    slo_ttft_s: float | None
    # This holds the known parts of the engine's setup.
    engine: dict[str, str] = field(default_factory=dict)


class Report(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    score: float
    fingerprint: Fingerprint | None = None
    route: str = ""
    measured_at: float = 0  # epoch seconds
    seconds: float = 0
    steps: tuple[Step, ...] = ()
    # This repeats the best step, for longer or with longer requests.
    confirmation: Step | None = None
    # If this is set, the steps were shortened and the score comes from it.
    full_length: FullLength | None = None
    chosen: int | None = None  # the concurrency that the limits come from
    limits: Limits = field(default_factory=Limits)
    # This is None unless it was measured for WORKLOAD_MODE=measured.
    costs: Costs | None = None
    notes: tuple[str, ...] = ()  # what the reader should know before trusting the numbers
    # The score is a first one, from a few seconds of measuring. A full benchmark replaces it.
    is_first: bool = False
    # A full benchmark could make way for a client at once and without a trace, so it may run in
    # service. A stored report that does not say so has not shown it.
    can_yield: bool = False

    @property
    def slo_ttft_s(self) -> float | None:
        return self.fingerprint.slo_ttft_s if self.fingerprint else None

    @property
    def ran_out_of_time(self) -> bool:
        return any(note.startswith(OUT_OF_TIME) for note in self.notes)

    def further_budgets(self, budget_s: float, used: int) -> int:
        """Return how many budgets a benchmark that improves on this one needs, or 0 if none would.

        An earlier one has had `used` budgets.
        """
        if not self.can_yield:
            return 0
        if self.is_first:
            return 1
        least = max(2 * self.seconds / budget_s, used)
        longer = (budgets for budgets in FURTHER_BUDGETS if budgets > least)
        return next(longer, 0) if self.ran_out_of_time else 0

    def chosen_step(self) -> Step:
        return next(step for step in self.steps if step.concurrency == self.chosen)

    def curve(self) -> tuple[CurvePoint, ...]:
        return tuple(
            CurvePoint(
                concurrency=step.concurrency,
                throughput=step.throughput,
                ttft_p95_s=step.ttft_s.p95 if step.ttft_s else None,
                chosen=step.concurrency == self.chosen,
                spare_s=self._spare_s(step),
            )
            for step in self.steps
        )

    def _spare_s(self, step: Step) -> float | None:
        if not step.throughput:
            return None
        best = max(self.steps, key=lambda each: each.throughput)
        spare_s = 1 / step.throughput - 1 / best.throughput
        # Throughput also rises because one request is set up while another runs, as on Ollama. That
        # does not make a token cheaper, and the time between tokens leaves it out.
        if step.between_tokens_s and step.writing and best.between_tokens_s and best.writing:
            token_s = step.between_tokens_s.p50 / step.writing
            spare_s = min(spare_s, token_s - best.between_tokens_s.p50 / best.writing)
        return max(spare_s, 0)
