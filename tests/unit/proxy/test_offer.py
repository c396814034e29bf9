"""What a worker tells the router about its routes and prices."""

import pytest
from msgspec.structs import replace

from workergate.bus.signals import Costs
from workergate.profiles.loader import load_profile
from workergate.profiles.routes import LoadedRoute
from workergate.profiles.schema import Profile, Route
from workergate.settings import read_settings
from workergate.vast.extensions import Prices
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_proxy.metering.learned import Learned
from workergate_proxy.offer import build_offer, offered_routes

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def settings_of(backend="vllm", **env):
    return read_settings({"BACKEND": backend, "MODEL_NAME": "a", "STATE_DIR": "/s"} | env)


def routes_of(settings, profile=None):
    profile = profile or load_profile(settings)
    routes = [LoadedRoute(path, profile, settings) for path in profile.routes]
    return {route.path: route for route in offered_routes(routes, settings.slo_ttft_seconds)}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        *((name, {COMPLETIONS, CHAT}) for name in ("vllm", "sglang", "ollama", "trtllm")),
        ("tgi", {CHAT}),
        ("llama", set()),
    ],
)
def test_usage_is_asked_for_only_where_a_stream_would_lack_it(backend, expected):
    routes = routes_of(settings_of(backend))

    assert {path for path, route in routes.items() if route.stream_usage} == expected
    assert routes[CHAT].prompt == ("messages", "tools")


def test_stream_usage_outdates_no_score():
    profile = load_profile(settings := settings_of())
    route = profile.routes[COMPLETIONS]
    without = replace(route, tokens=replace(route.tokens, stream_usage=False))
    earlier = replace(profile, routes=profile.routes | {COMPLETIONS: without})

    assert fingerprint(earlier, settings) == fingerprint(profile, settings)


def test_the_token_limits_fields_are_in_the_engines_order():
    assert routes_of(settings_of("llama"))[COMPLETIONS].limit == ("n_predict", "max_tokens")


@pytest.mark.parametrize(
    ("max_queue_time", "env", "expected"),
    [
        (None, {}, None),
        (20, {}, 20),
        (600, {}, 450),
        (900, {}, 900),
        (20, {"SLO_TTFT_SECONDS": "2"}, 0),
    ],
)
def test_a_request_may_wait_as_long_as_the_worker_would_let_it(max_queue_time, env, expected):
    routes = {"/a": Route(), "/b": Route(parallel=True)}
    offered = routes_of(settings_of(**env), Profile(routes=routes, max_queue_time=max_queue_time))

    assert offered["/a"].max_wait_s == expected
    assert [route.takes_slot for route in offered.values()] == [True, False]


@pytest.mark.parametrize(
    ("prompt_token", "expected"), [(0.1, Prices(0.000667, 0.00667, 0.4)), (None, None)]
)
def test_prices_follow_the_learned_speed(prompt_token, expected):
    learned = Learned.from_benchmark(Costs(score=300, saturating=4, prompt_token=prompt_token), 300)
    learned.speed = 0.5
    learned.prefilled_share.add(0.4)

    assert build_offer((), None, learned, 4).prices == expected
