"""One request's estimate and settlement."""

import collections
import json
import math
import random
from pathlib import Path

import pytest
from msgspec import msgpack

from tests.support.profiles import prepare, routes_of
from workergate.bus.events import Kind, Outcome
from workergate.bus.signals import Costs, EngineState, Phase, TokenCounts
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.learned import LearnedFile
from workergate_proxy.metering.meter import Meter

ROUTES = routes_of(
    BACKEND="vllm", OPENAI_ROUTES="/v1/completions,/v1/chat/completions,/v1/embeddings"
)
COMPLETIONS, CHAT, EMBEDDINGS = ROUTES.values()
STORED = Path(__file__).parents[2] / "samples/format-1/estimates.v1"
COSTS = Costs(score=1000, saturating=1, prompt_token=0.1, tokens_per_byte=0.25)
PROMPT = "abc " * 999 + "ab"  # 4,000 bytes with its quotes


class Scales:
    def __init__(self, costs=COSTS, restored=None, **engine):
        self.journal, self.now = Journal(1), 0.0
        self.meter = Meter(self.journal, None, None, restored)
        engine = {"score": costs.score, "costs": costs} | engine
        self.meter.calibrate(EngineState(started_at=0, phase=Phase.READY, **engine), 0)

    def estimate(self, route=CHAT, **payload):
        return self.meter.estimate(route, prepare(route, payload))

    def start(self, request_cost, now):
        self.meter.open(
            request_cost, self.journal.open(Kind.REQUEST, 1, request_cost.workload, 0), now
        )
        self.meter.start(request_cost, now)
        return request_cost

    def settle(
        self, reply=b"", *, events=0, seconds=5, outcome=Outcome.SERVED, route=CHAT, **payload
    ):
        request_cost = self.start(self.estimate(route, **payload), self.now)
        request_cost.pieces, request_cost.events, request_cost.streams = (
            [reply],
            events,
            bool(events),
        )
        self.now += seconds
        actual_work = self.meter.actual_work(request_cost, ExchangeResult(outcome), self.now)
        self.meter.tick(self.now)
        return actual_work


def usage(prompt, answer, **more):
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, **more}
    return json.dumps({"choices": [], "usage": counts}).encode()


def test_an_answer_is_foreseen_from_replies_to_like_limits_and_never_above_its_own():
    scales = Scales()
    assert scales.estimate(messages=PROMPT, max_tokens=4096, n=2).workload == 200 + 2 * 500

    for _ in range(100):
        scales.settle(usage(1000, 60), messages=PROMPT, max_tokens=4096)

    assert scales.estimate(messages=PROMPT, max_tokens=5000).workload == pytest.approx(260)
    assert scales.estimate(messages=PROMPT, max_tokens=200).workload == 200 + 200


@pytest.mark.parametrize(
    ("reply", "events", "workload"),
    [
        (usage(2000, 70), 5, 400 + 70),
        (usage(2000, 70, cached_tokens=1900), 0, 20 + 70),
        (usage(2000, 0), 0, 400),
        (b"", 70, 200 + 70),
        (b"", 900, 200 + 300),
        (usage(10**8, 10**8), 70, 200 + 70),
        (usage(-1, -1), 0, 200 + 300),
    ],
)
def test_a_request_is_settled_by_usage_then_by_events(reply, events, workload):
    actual_work = Scales().settle(reply, events=events, messages=PROMPT, max_tokens=300)

    assert actual_work.workload == pytest.approx(workload)


@pytest.mark.parametrize(
    ("backend", "request_", "workload"),
    [
        ("vllm", {"prompt": PROMPT, "n": 8}, 200),
        ("llama", {"prompt": PROMPT, "n": 8}, 8 * 200),
        ("llama", {"prompt": [PROMPT] * 3}, 600 + 3 * 200),
        ("llama", {"prompt": PROMPT, "n": 8, "events": 500}, 500),
    ],
)
def test_only_llamas_usage_is_of_one_answer_among_several(backend, request_, workload):
    route, reply = (
        routes_of(BACKEND=backend)["/v1/completions"],
        usage(2000, 200, cached_tokens=2000),
    )

    actual_work = Scales().settle(reply, route=route, max_tokens=200, **request_)

    assert actual_work.workload == pytest.approx(workload, abs=1)


@pytest.mark.parametrize(("seconds", "workload"), [(0.05, 100), (0.1, 200)])
def test_a_prompt_that_an_idle_engine_was_reading_counts_when_its_client_leaves(seconds, workload):
    scales = Scales(Costs(score=1000, saturating=128, prompt_token=0.1, tokens_per_byte=0.25))

    actual_work = scales.settle(seconds=seconds, outcome=Outcome.CANCELLED, messages=PROMPT)

    assert actual_work.workload == pytest.approx(workload)


def open_together(scales, count, route, **payload):
    return [scales.start(scales.estimate(route, **payload), 0) for _ in range(count)]


def test_prompts_that_are_left_together_count_for_no_more_than_the_engine_could_do():
    scales = Scales(Costs(score=1000, saturating=128, prompt_token=0.1, tokens_per_byte=0.25))
    open_requests = open_together(scales, 32, CHAT, messages=PROMPT * 10)
    for request_cost in open_requests:
        scales.meter.stop(request_cost, 3)

    actual_work = [
        scales.meter.actual_work(request_cost, ExchangeResult(Outcome.CANCELLED), 3)
        for request_cost in open_requests
    ]

    assert sum(each.workload for each in actual_work) == pytest.approx(3 * 10_000 * 0.2)


@pytest.mark.parametrize("left_one_in", [1, 3])
def test_a_burst_with_unknown_work_in_the_engines_queue_does_not_lower_the_score(left_one_in):
    scales = Scales(Costs(score=1000, saturating=4, prompt_token=0.1, tokens_per_byte=0.25))
    for number, request_cost in enumerate(open_together(scales, 100, COMPLETIONS, prompt=""), 1):
        request_cost.pieces = [usage(1, 500)]
        scales.meter.stop(request_cost, now := number / 2)
        outcome = Outcome.SERVED if number % left_one_in else Outcome.CANCELLED
        scales.meter.actual_work(request_cost, ExchangeResult(outcome), now)
        scales.meter.tick(now)

        assert scales.meter.learned.speed == pytest.approx(1, rel=0.05)


def score_after_saturation(route, payload, reply, seconds_each, leaving=0.0):
    """Over the benchmark's, after 600 s with all of 128 slots taken."""
    scales = Scales(Costs(score=6400, saturating=128, prompt_token=0.1, tokens_per_byte=0.25))
    meter, request, rng = scales.meter, prepare(route, payload), random.Random(1)
    running = collections.deque()
    for number in range(int(600 / seconds_each * 128)):
        now = number * seconds_each / 128
        if len(running) == 128:
            meter.stop(ended := running.popleft(), now)
            outcome = Outcome.CANCELLED if rng.random() < leaving else Outcome.SERVED
            ended.pieces = [reply]
        running.append(scales.start(meter.estimate(route, request), now))
        if number % 8 == 0:
            meter.tick(now)
        if number >= 128:
            meter.actual_work(ended, ExchangeResult(outcome), now)
    return meter.learned.speed


@pytest.mark.parametrize(("seconds_each", "share"), [(20, 0.5), (10, 1)])
def test_the_score_follows_although_some_clients_leave_without_a_stream(seconds_each, share):
    found = score_after_saturation(COMPLETIONS, {"prompt": ""}, usage(1, 500), seconds_each, 0.1)

    assert found == pytest.approx(share, rel=0.1)


def test_requests_that_run_no_model_do_not_move_the_score():
    tokenize = routes_of(BACKEND="llama")["/tokenize"]

    assert score_after_saturation(tokenize, {"content": "x"}, b"{}", 5) == pytest.approx(1)


@pytest.mark.parametrize("copies", [1, 8])
def test_the_engines_counters_say_how_much_of_a_prompt_was_cached(copies):
    scales = Scales()
    for n in range(100):
        counted = {"prompt": copies * 1000 * n, "cached": (copies * 1000 - 100) * n}
        scales.meter.on_token_counts(TokenCounts(**counted))
        actual_work = scales.settle(usage(1000, 40), messages=PROMPT, n=copies)

    assert actual_work.workload == pytest.approx(0.2 * 100 + 40, rel=0.05)


@pytest.mark.parametrize(
    ("outcome", "events", "workload"),
    [(Outcome.CANCELLED, 30, 40 + 30), (Outcome.CANCELLED, 0, 100), (Outcome.CALLER_ERROR, 0, 0)],
)
def test_an_unfinished_request_counts_for_what_the_engine_did(outcome, events, workload):
    actual_work = Scales().settle(events=events, seconds=0.05, outcome=outcome, messages=PROMPT)

    assert actual_work.workload == pytest.approx(workload)


def test_odd_replies_do_not_move_the_estimates_far():
    scales, payload = Scales(), {"messages": PROMPT, "max_tokens": 30_000}
    for n in range(300):
        odd = n % 50 == 49
        scales.settle(usage(30_000, 30_000) if odd else usage(1000, 60), seconds=60, **payload)

    assert scales.estimate(**payload).workload == pytest.approx(260, rel=0.05)


def test_the_engines_counters_correct_what_is_guessed_of_streams():
    scales = Scales()
    for n in range(30):
        scales.meter.on_token_counts(TokenCounts(prompt=2000 * n, answer=150 * n))
        actual_work = scales.settle(events=50, messages=PROMPT, max_tokens=300)

    assert (actual_work.prompt_tokens, actual_work.answer_tokens) == pytest.approx(
        (2000, 150), rel=0.1
    )


@pytest.mark.parametrize(
    ("reply", "events", "prompt"),
    [(usage(10, 1), 4, "hi"), (usage(10, 300), 5, "hi"), (usage(1500, 20), 0, "a picture" * 20)],
    ids=["one token", "buffered", "more tokens than bytes"],
)
def test_one_clients_replies_do_not_change_how_anothers_stream_is_settled(reply, events, prompt):
    scales = Scales()
    for _ in range(200):
        scales.settle(reply, events=events, messages=prompt, max_tokens=400)

    actual_work = scales.settle(events=500, messages=PROMPT, max_tokens=4096)

    assert (actual_work.prompt_tokens, actual_work.answer_tokens) == (1000, 500)


def workflow(steps, seed):
    node = {"class_type": "KSampler", "inputs": {"steps": steps, "seed": seed, "text": str(seed)}}
    return {"input": {"workflow_json": {str(seed): node}}}


def test_a_comfyui_job_weighs_the_time_of_jobs_like_it():
    route, scales = (
        routes_of(BACKEND="comfyui-json")["/generate/sync"],
        Scales(Costs(score=20, saturating=1)),
    )
    assert scales.estimate(route, **workflow(20, 1)).workload == 100

    assert scales.settle(seconds=2, route=route, **workflow(20, 2)).workload == 40
    assert scales.settle(seconds=300, route=route, **workflow(999, 3)).workload == 6000

    assert scales.estimate(route, **workflow(20, 4)).workload == pytest.approx(40)
    assert scales.estimate(route, **workflow(999, 5)).workload == pytest.approx(6000)


def own_route(tmp_path, text):
    (tmp_path / "hooks.py").write_text(
        "def pages(body, payload, settings):\n    return float(body)\n"
    )
    (tmp_path / "own.yaml").write_text(f"extends: vllm\nroutes:\n  {text}\n")
    return routes_of(ENGINE_PROFILE=tmp_path / "own.yaml")[text.partition(":")[0]]


@pytest.mark.parametrize(
    ("reply", "workload"), [(b"7", 7), (b"-7", 100), (b"nan", 100), (b"?", 100)]
)
def test_a_routes_own_hook_settles_it_unless_it_fails(tmp_path, reply, workload):
    route = own_route(tmp_path, "/read: {delivered: 'hooks:pages'}")

    assert Scales().settle(reply, route=route).workload == workload


def test_a_users_own_parser_is_not_followed_by_our_likeness(tmp_path):
    (tmp_path / "hooks.py").write_text("def plain(payload, settings):\n    return dict(payload)\n")
    profile = tmp_path / "own.yaml"
    profile.write_text("extends: comfyui-json\nroutes:\n  /generate/sync: {parse: 'hooks:plain'}\n")

    job = prepare(routes_of(ENGINE_PROFILE=profile)["/generate/sync"], workflow(20, 1))

    assert (job.workload, job.likeness) == (100, None)


def test_a_users_own_workload_wins_over_the_tokens_that_it_inherits(tmp_path):
    route = own_route(tmp_path, "/v1/completions: {workload: 3}")

    assert Scales().settle(usage(1000, 60), route=route, prompt=PROMPT).workload == 3


@pytest.mark.parametrize(
    ("env", "workload"),
    [({}, 50_000), ({"WORKLOAD_MODE": " Requested"}, 4000), ({"BENCHMARK_MODE": "fixed"}, 4000)],
)
def test_only_the_requested_mode_caps_a_formula(env, workload):
    route = routes_of(BACKEND="vllm", **env)["/v1/embeddings"]

    assert prepare(route, {"input": "a" * 60_000}).workload == workload


@pytest.mark.parametrize(
    ("context", "answered", "tokens", "believed"),
    [
        (4096, 0, 1_000_000, 4096),
        (131_072, 0, 1_000_000, 8192),
        (131_072, 0, 100_000, 100_000),
        (0, 0, 100_000, 8192),
        (0, 60_000, 100_000, 100_000),
        (0, 60_000, 1_000_000, 120_000),
    ],
)
def test_a_prompt_is_guessed_no_longer_than_the_engine_can_take(
    context, answered, tokens, believed
):
    scales = Scales(context_lengths={"model": context})
    scales.settle(usage(answered, 1), messages="abc " * answered, seconds=60)

    request_cost = scales.estimate(messages="abc " * tokens, max_tokens=1)

    assert request_cost.workload == pytest.approx(0.2 * believed + 1, abs=1)


def test_a_zero_for_cache_hits_is_believed_only_from_an_engine_that_has_shown_one():
    scales, quick = Scales(), {"messages": PROMPT, "seconds": 0.04}

    assert scales.settle(usage(1000, 40, cached_tokens=0), **quick).workload == pytest.approx(40)
    scales.settle(usage(1000, 40, cached_tokens=900), **quick)
    workloads = [
        scales.settle(usage(1000, 40, cached_tokens=0), **quick).workload for _ in range(120)
    ]
    assert (workloads[0], workloads[-1]) == pytest.approx((240, 40))


def test_a_reply_that_claims_the_impossible_counts_as_an_estimate_and_teaches_nothing():
    scales = Scales()

    actual_work = scales.settle(
        usage(999_999_999, 1, cached_tokens=1), messages=PROMPT, max_tokens=1
    )

    assert (actual_work.prompt_tokens, actual_work.prompt_is_estimate) == (1000, True)
    assert scales.estimate(messages=PROMPT * 1000, max_tokens=1).workload < 0.2 * 8192 + 2


@pytest.mark.parametrize(("seconds", "tokens"), [(0.5, 10_000), (60, 100_000)])
def test_estimates_raise_the_bound_on_a_prompt_only_if_the_engine_took_that_long(seconds, tokens):
    scales = Scales()
    for _ in range(8):
        actual_work = scales.settle(events=1, messages=PROMPT * 100, seconds=seconds)

    assert actual_work.prompt_tokens == pytest.approx(tokens, rel=0.01)


def test_a_cached_prompt_with_a_link_is_bounded_by_its_time_too():
    messages = [{"image_url": "https://example.com/a"}, {"text": PROMPT}]

    assert Scales().settle(
        usage(1800, 40), messages=messages, seconds=0.05
    ).workload == pytest.approx(60)


@pytest.mark.parametrize(
    "damage",
    [
        {"speed": 0.0},
        {"speed": math.nan},
        {"recent_cost": 0.0},
        {"read_share": {"_value": 1.0, "_is_stale": True}},
    ],
)
def test_stored_estimates_with_impossible_numbers_are_not_used(tmp_path, damage):
    (tmp_path / "estimates.v1").write_bytes(
        msgpack.encode(msgpack.decode(STORED.read_bytes()) | damage)
    )

    assert LearnedFile(tmp_path).load() is None


def test_a_flood_teaches_only_so_much_in_a_second_but_is_settled_in_full():
    scales = Scales()
    open_requests = open_together(scales, 300, CHAT, max_tokens=4096)
    for number, request_cost in enumerate(open_requests):
        request_cost.pieces = [usage(1, 100 if number < 256 else 400)]
        actual_work = scales.meter.actual_work(request_cost, ExchangeResult(Outcome.SERVED), 5)

    assert (actual_work.answer_tokens, scales.estimate(max_tokens=4096).decode) == (400, 100)


def test_a_given_score_stays_and_so_workloads_are_in_the_engines_own_unit():
    scales = Scales(score=900, score_is_given=True)

    actual_work = scales.settle(usage(2000, 70), messages=PROMPT)

    assert (actual_work.workload, scales.meter.score) == (0.1 * 2000 + 70, 900)


@pytest.mark.parametrize(
    ("stored", "costs", "answer"),
    [
        (None, COSTS, 60),
        (None, Costs(score=2000, saturating=1, prompt_token=0.1), 500),
        (b"\x81damaged", COSTS, 500),
    ],
    ids=["the sample", "of another benchmark", "damaged"],
)
def test_stored_estimates_are_used_if_they_fit(tmp_path, stored, costs, answer):
    (tmp_path / "estimates.v1").write_bytes(stored or STORED.read_bytes())

    scales = Scales(costs, LearnedFile(tmp_path).load())

    assert scales.estimate(messages=PROMPT, max_tokens=4096).decode == answer
