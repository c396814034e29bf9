"""Teams' limits and model lists, with a real Redis and real clients. Workers are stand-ins."""

import asyncio
import collections
import time
from types import SimpleNamespace

import pytest

from tests.support.router import Held, answers, key_of, serving, write_teams
from tests.support.waiting import until
from workergate.errors import SetupError
from workergate_router.teams import limits

CHAT = "/v1/chat/completions"
HELLO = {"model": "a", "messages": [{"role": "user", "content": "Hello"}]}
USED_30 = {"usage": {"prompt_tokens": 5, "completion_tokens": 25}}
OFFER = serving("a", reports_usage=True)


@pytest.fixture
def limited(start_router, state_dir):
    def start(settings, **env):
        write_teams(state_dir, f"red: {{{settings}}}")
        return start_router(**env)

    return start


async def statuses(calls):
    return collections.Counter(status for status, _ in await asyncio.gather(*calls))


@pytest.mark.core
@pytest.mark.parametrize(
    "limit", ["requests_per_minute: 3", "tokens_per_minute: 350", "tokens_per_month: 350"]
)
async def test_a_burst_at_two_routers_cannot_overshoot(limited, join, redis_url, limit):
    routers, held = [await limited(limit, REDIS_URL=redis_url) for _ in range(2)], Held()
    for router in routers:
        await join(*[held] * 99, to=router)

    calls = [asyncio.create_task(each.chat_as("red", max_tokens=100)) for each in routers * 10]
    await until(lambda: len(held.seen) + sum(call.done() for call in calls) == 20)
    held.finish(21)

    assert await statuses(calls) == {200: 3, 429: 17}
    assert (await routers[0].chat_as("blue"))[0] == 200


async def test_a_debt_outlasts_the_router_that_recorded_it(limited, join, redis_url, monkeypatch):
    first = await limited("tokens_per_minute: 2000", REDIS_URL=redis_url)
    await join(answers(200, {"usage": {"prompt_tokens": 5, "completion_tokens": 20_000}}), to=first)
    assert (await first.chat_as("red"))[0] == 200
    await first.__aexit__()

    two_minutes_on = SimpleNamespace(time=lambda: time.time() + 120)
    monkeypatch.setattr("workergate_router.teams.limiter.time", two_minutes_on)
    second = await limited("tokens_per_minute: 2000", REDIS_URL=redis_url)
    await join(to=second)

    assert (await second.chat_as("red"))[0] == 429


async def test_a_burst_without_token_limits_is_held_back_too(limited, join):
    router = await limited("tokens_per_month: 20000")
    await join(*[held := Held()] * 99, to=router)

    calls = [asyncio.create_task(router.chat_as("red")) for _ in range(10)]
    await until(lambda: len(held.seen) + sum(call.done() for call in calls) == 10)
    held.finish(10)

    assert 1 <= (await statuses(calls))[200] <= 2


@pytest.mark.parametrize("limit", ["tokens_per_minute: 200", "tokens_per_month: 200"])
async def test_a_reservation_is_settled_with_what_was_used(limited, join, redis_url, limit):
    routers = [await limited(limit, REDIS_URL=redis_url) for _ in range(2)]
    for router in routers:
        await join(*[answers(200, USED_30)] * 9, to=router)

    answered = []
    for router in routers * 3:
        answered.append((await router.chat_as("red", max_tokens=100))[0])
        await router.usage()  # this waits until Redis has the settlement

    assert answered == [200] * 4 + [429] * 2


async def test_a_refused_or_abandoned_request_holds_nothing(limited, join):
    router = await limited("requests_per_minute: 1, tokens_per_month: 100, models: [a]")
    leaving = asyncio.create_task(router.chat_as("red", max_tokens=100))
    await router.until_waiting(1)
    leaving.cancel()
    await router.until_waiting(0)
    await join(answers(400), to=router)

    asked = {"max_tokens": 101}, {"model": "b"}, {"max_tokens": 100}, {"max_tokens": 100}, {}
    answered = [(await router.chat_as("red", **payload))[0] for payload in asked]

    assert answered == [429, 404, 400, 200, 429]


async def test_a_limit_is_no_demand_for_workers(limited, join):
    router = await limited("requests_per_minute: 0")
    await join(to=router)

    assert (await router.chat_as("red"))[0] == 429

    assert (await router.metrics())["workers_needed", "a"] == 0


@pytest.fixture(params=["openai", "anthropic"])
def client(request):
    """Calls as red with a real client. Returns the headers or error, and the requests it took."""
    library = pytest.importorskip(request.param)

    async def call(router, max_tokens=10):
        async def count():
            found = await router.metrics()
            return sum(n for name, n in found.items() if name[:2] == ("requests_total", "red"))

        before = await count()
        if request.param == "openai":
            sdk = library.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key-of-red")
            create = sdk.chat.completions.with_raw_response.create
        else:
            sdk = library.AsyncAnthropic(base_url=router.url, api_key="key-of-red")
            create = sdk.messages.with_raw_response.create
        async with sdk:
            try:
                result = (await create(**HELLO, max_tokens=max_tokens)).headers
            except library.RateLimitError as error:
                result = error
        return result, await count() - before

    call.api = request.param
    return call


@pytest.mark.parametrize(("unit", "limit"), [("requests", 1), ("tokens", 40)])
async def test_a_real_client_waits_out_a_rate_limit(
    limited, join, client, monkeypatch, unit, limit
):
    monkeypatch.setattr(limits, "WINDOW_S", 3)
    router = await limited(f"{unit}_per_minute: {limit}")
    await join(*[answers(200, USED_30)] * 2, to=router)

    headers, _ = await client(router)
    later, tries = await client(router)

    name = {"openai": f"x-ratelimit-limit-{unit}", "anthropic": f"anthropic-ratelimit-{unit}-limit"}
    assert (headers[name[client.api]], later[name[client.api]]) == (str(limit), str(limit))
    assert tries <= 2  # one, if the machine was so slow that the window had passed


@pytest.mark.parametrize(
    ("limit", "code"), [("tokens_per_month", "insufficient_quota"), ("tokens_per_minute", "rate_")]
)
async def test_a_real_client_gives_up_when_waiting_is_useless(limited, join, client, limit, code):
    router = await limited(f"{limit}: 100")
    await join(to=router)

    error, tries = await client(router, max_tokens=200)

    assert (tries, code in str(error.body), "max_tokens" in error.message) == (1, True, True)
    assert "retry-after" not in error.response.headers


async def test_a_team_reaches_and_sees_only_its_models(limited, join):
    router, red = await limited("models: [A, tuned]"), key_of("red")
    own = await join(to=router, serves=OFFER)
    other = await join(to=router, serves=serving("secret", "tuned", reports_usage=True))

    refused = [
        await router.chat_as("red", model="secret"),
        await router.chat_as("red", model="unknown"),
        await router.chat_as("red"),
        await router.chat_as("red", model="tuned", Model="secret"),
        await router.call("/v1/jobs", {"route": CHAT, "payload": {"model": "secret"}}, red),
        await router.call("/v1/models/secret", headers=red),
        await router.call("/route/", {"endpoint": "local", "model": "secret"}, red),
        await router.call("/route/", {"endpoint": "local", "model": "tuned"}, red),
    ]
    tickets = [(await router.call("/route/", {"endpoint": "local"}, red))[1] for _ in range(4)]
    _, listed = await router.call("/v1/models", headers=red)

    assert {status for status, _ in refused} == {400, 404}
    assert ({ticket["url"] for ticket in tickets}, other.bodies) == ({own.url}, [])
    assert [model["id"] for model in listed["data"]] == ["a", "tuned"]
    assert "secret" not in str([refused, tickets])
    assert (await router.chat_as("red", model="tuned"))[0] == 200


async def test_a_model_that_joins_later_is_checked_too(limited, join):
    router = await limited("models: [b]", GATEWAY_RETRY_SECONDS=1)
    waiting = asyncio.create_task(router.chat_as("red", model="b"))
    await router.until_waiting(1)

    worker = await join(to=router)

    assert ((await waiting)[0], worker.bodies) == (404, [])


@pytest.mark.parametrize(
    ("limit", "offer", "answered"),
    [
        ("requests_per_minute: 2", OFFER, [200, 200, 429]),
        ("requests_per_minute: 2", serving("a"), [403] * 3),
        ("tokens_per_month: 9000000", OFFER, [403] * 3),
    ],
)
async def test_tickets_are_no_way_round_a_limit(limited, join, limit, offer, answered):
    router = await limited(limit)
    await join(to=router, serves=offer)

    replies = [await router.call("/route/", {"endpoint": "local"}, key_of("red")) for _ in range(3)]

    assert [status for status, _ in replies] == answered


async def test_a_mistake_lifts_no_limit_even_after_a_restart(limited, join, state_dir, caplog):
    router, file = await limited("requests_per_minute: 0"), state_dir / "teams.yaml"

    file.write_bytes(b"\xef\xbb\xbf# limits\r\nred: {request_per_minute: 5}\r\n")
    await until(lambda: "teams.yaml, line 2" in caplog.text)
    await router.__aexit__()
    await router.__aenter__()
    await join(to=router)

    assert (await router.chat_as("red"))[0] == 429
    assert "line 2" in (await router.call("/fleet"))[1]["problems"][0]
    assert (await router.call("/fleet", headers=key_of("red")))[0] == 403

    file.write_bytes(b"\xef\xbb\xbfred: {requests_per_minute: 5}\r\nrde: {}\r\n")
    await until(lambda: "names the team rde" in caplog.text)
    assert (await router.chat_as("red"))[0] == 200


async def test_a_named_file_that_disappears_lifts_no_limit(limited, join, state_dir, caplog):
    router = await limited("requests_per_minute: 0", ROUTER_TEAMS_FILE=state_dir / "teams.yaml")
    await join(to=router)

    (state_dir / "teams.yaml").unlink()

    await until(lambda: "nothing changes until it can be read" in caplog.text)
    assert (await router.chat_as("red"))[0] == 429


async def test_a_router_that_has_never_seen_a_right_file_does_not_start(limited):
    with pytest.raises(SetupError, match=r"teams\.yaml, line 1: share of red must be"):
        await limited("share: lots")
