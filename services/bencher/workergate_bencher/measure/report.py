"""What a benchmark found: the format of `.has_benchmark.json` and of `workergate bench`'s JSON."""

from msgspec import Struct, field

from workergate.bus.signals import Costs, CurvePoint, Limits

FORMAT_VERSION = 1
FURTHER_BUDGETS = (4, 16)  # for a benchmark that ran out of time: times BENCHMARK_SECONDS, in turn
OUT_OF_TIME = "the time ran out"  # stored notes begin with these words


class Percentiles(Struct, frozen=True):
    p50: float
    p95: float


class Step(Struct, frozen=True, kw_only=True):
    """One concurrency. None is a number that could not be had, never a zero."""

    concurrency: int
    scale: float = 1  # below 1, its requests were shortened to fit the time
    seconds: float
    successes: int
    failures: int = 0
    first_failure: str = ""
    throughput: float  # workload a second
    load: float  # workload in flight
    prompt_tokens_each: float | None = None  # read for each unit of the throughput
    prompt_length: float | None = None  # the tokens read for a request
    ttft_s: Percentiles | None = None
    between_tokens_s: Percentiles | None = None
    duration_s: Percentiles | None = None
    writing: int | None = None  # the most streams that got tokens at the same time
    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None
    no_metrics: str = ""  # why the three above are all missing


class FullLength(Struct, frozen=True, kw_only=True):
    """The engine's speed on requests of full length, found without sending one."""

    concurrency: int
    context: float  # the mean number of tokens before a token of such a request's answer
    timed_context: float
    writing: float  # the answers' workload a second at `context`, with no prompts to read
    reading_s: float  # the engine's time for such a request's prompt
    is_cut_off: bool = False  # the timed contexts were too short to reach `context`


class Fingerprint(Struct, frozen=True, kw_only=True):
    """What a score depends on."""

    model: str
    profile: str
    gpus: tuple[str, ...]
    mode: str
    max_concurrency: int | None
    slo_ttft_s: float | None
    engine: dict[str, str] = field(default_factory=dict)  # its setup, as far as it was seen


class Report(Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    score: float
    fingerprint: Fingerprint | None = None
    route: str = ""
    measured_at: float = 0  # epoch seconds
    seconds: float = 0
    steps: tuple[Step, ...] = ()
    confirmation: Step | None = None  # the top again, longer or with longer requests
    full_length: FullLength | None = None  # where the steps were shortened, it gives the score
    chosen: int | None = None  # the concurrency that the limits come from
    limits: Limits = field(default_factory=Limits)
    costs: Costs | None = None  # None: it was not measured for WORKLOAD_MODE=measured
    notes: tuple[str, ...] = ()  # what the reader should know before trusting the numbers

    @property
    def slo_ttft_s(self) -> float | None:
        return self.fingerprint.slo_ttft_s if self.fingerprint else None

    @property
    def ran_out_of_time(self) -> bool:
        return any(note.startswith(OUT_OF_TIME) for note in self.notes)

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
        # Throughput also rises because one request is set up while another runs, as on Ollama.
        # That is no gain for each token, and the time between tokens leaves it out.
        if step.between_tokens_s and step.writing and best.between_tokens_s and best.writing:
            token_s = step.between_tokens_s.p50 / step.writing
            spare_s = min(spare_s, token_s - best.between_tokens_s.p50 / best.writing)
        return max(spare_s, 0)
