"""Answers that outlive their worker, seen by real clients.

The workers are stand-ins that replay what llama.cpp and vLLM really sent.
"""

import asyncio
import json
import logging
import re
from pathlib import Path

import openai
import pytest
from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.router import API_KEY, Held, answers, hangs_up, serving, until_ready
from tests.support.waiting import until
from workergate_router.resuming import answer as answer_module

SAMPLES = Path(__file__).parents[2] / "samples"
CHAT, DONE = "/v1/chat/completions", b"data: [DONE]\n\n"
QUESTION = [{"role": "user", "content": "Count from one to nine."}]
STREAM = {"messages": QUESTION, "stream": True}
OFFER = serving("a", each_route={"repeatable": True})
PROMPT_TOKENS, ANSWER_TOKENS = 36, 6  # of every sample
TEXT = re.compile(rb'"delta":(?:\{"content":|\{"type":"text_delta","text":|)(".*?")[,}]')


def events_of(name):
    sample = (SAMPLES / f"streams/{name}.sse").read_bytes()
    return [event + b"\n\n" for event in sample.split(b"\n\n") if event]


def texts_in(events):
    return [json.loads(found[1]) for event in events if (found := TEXT.search(event))]


def prefill_of(payload):
    last = payload.get("messages", payload.get("input"))[-1]
    text = last["content"] if last["role"] == "assistant" else ""
    return text if isinstance(text, str) else text[0]["text"]


def breaks_after(events, then=b""):
    async def handler(request):
        stream = await start_stream(request)
        await stream.write(b"".join(events) + then)
        await asyncio.sleep(0.02)
        request.transport.close()
        return stream

    return handler


def goes_on(name, new_turn_at=""):
    """Answer as that engine would, from wherever the prefill ends. A token is one sample event."""

    async def handler(request):
        payload = (await request.json())["payload"]
        events = events_of(f"{name}-{request.path.split('/')[2]}")
        texts, prefill = texts_in(events), prefill_of(payload)
        had = next((n for n in range(7) if "".join(texts[:n]) == prefill), 1)
        if not payload.get("stream"):
            closing = 6 if prefill and request.path == new_turn_at else 0
            return web.json_response({"usage": {"prompt_tokens": 10 + had + closing}})
        prompt_tokens, had = PROMPT_TOKENS + had, min(had, ANSWER_TOKENS - 1)
        for event in [event for event in events if TEXT.search(event)][:had]:
            events.remove(event)
        body = re.sub(rb'"(chatcmpl-|msg_|resp_)', rb'"\1next', b"".join(events))
        body = re.sub(rb'(_tokens"):36\b', rb"\1:%d" % prompt_tokens, body)
        body = re.sub(rb'(_tokens"):6\b', rb"\1:%d" % (ANSWER_TOKENS - had), body)
        return web.Response(body=body, content_type="text/event-stream")

    return handler


@pytest.fixture
async def pair(join):
    """`await pair(first, then)` joins two workers. The first handler gets each request first."""

    async def start(first, then):
        return (
            await join(*first, serves=OFFER),
            await join(*[then] * 999, serves=OFFER, cur_load=1e6),
        )

    return start


async def read_chat(router, _):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
        asked = {"max_tokens": ANSWER_TOKENS, "stream_options": {"include_usage": True}}
        chunks = [
            c async for c in await client.chat.completions.create(model="a", **STREAM, **asked)
        ]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert [choice.delta.role for choice in choices if choice.delta.role] == ["assistant"]
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    usage, text = chunks[-1].usage, "".join(choice.delta.content or "" for choice in choices)
    return text, usage.prompt_tokens, usage.completion_tokens


async def read_messages(router, anthropic):
    client = anthropic.AsyncAnthropic(base_url=router.url, api_key=API_KEY)
    async with client, client.messages.stream(model="a", messages=QUESTION, max_tokens=6) as stream:
        kinds = [event.type async for event in stream if "text" not in event.type]
        message = await stream.get_final_message()
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        *("message_start", "content_block_start", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert message.stop_reason == "max_tokens"
    usage, (block,) = message.usage, message.content
    return (
        block.text,
        usage.input_tokens + (usage.cache_read_input_tokens or 0),
        usage.output_tokens,
    )


async def read_responses(router, _):
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
        asked = {"model": "a", "input": QUESTION, "max_output_tokens": 6, "stream": True}
        events = [event async for event in await client.responses.create(**asked)]
    kinds = [event.type for event in events if not event.type.endswith("delta")]
    numbers, final = [event.sequence_number for event in events], events[-1].response
    text = "".join(event.delta for event in events if event.type.endswith("delta"))
    assert (len(kinds), len(set(kinds))) == (8, 8)
    assert numbers in ([None] * len(events), list(range(len(events))))
    assert (final.id, final.output_text, events[-4].text) == (events[0].response.id, text, text)
    assert len({getattr(event, "item_id", final.output[0].id) for event in events}) == 1
    return text, final.usage.input_tokens, final.usage.output_tokens


READERS = {"chat": read_chat, "messages": read_messages, "responses": read_responses}


@pytest.mark.parametrize("engine_name", ["llama", "vllm"])
@pytest.mark.parametrize("api", READERS)
async def test_a_client_sees_one_answer_wherever_it_breaks(
    router, pair, anthropic, engine_name, api
):
    events = events_of(f"{engine_name}-{api}")
    cuts = range(len(events) + 1)
    # vLLM begins a new turn after a prefill of Messages.
    next_engine = goes_on(engine_name, new_turn_at="/v1/messages" * (engine_name == "vllm"))
    half_an_event = b"data: {"
    first, _ = await pair([breaks_after(events[:cut], half_an_event) for cut in cuts], next_engine)

    for cut in cuts:
        text, *counts = await READERS[api](router, anthropic)

        # vLLM's samples differ in one word between its APIs.
        assert text.replace(" the ", " for ") == "".join(texts_in(events)).replace(" the ", " for ")
        assert counts == [PROMPT_TOKENS, ANSWER_TOKENS], cut
    assert len(first.bodies) == len(cuts)
    assert (await router.usage())["default"][::2] == [len(cuts), ANSWER_TOKENS * len(cuts)]


def chunk(content=None, finish_reason=None, **delta):
    delta = delta if content is None else delta | {"content": content}
    return sse({"id": "a", "choices": [{"delta": delta, "finish_reason": finish_reason}]})


def streams(*events, probe=lambda payload: 10 + len(prefill_of(payload).split())):
    async def handler(request):
        if not (payload := (await request.json())["payload"]).get("stream"):
            return web.json_response({"usage": {"prompt_tokens": probe(payload)}})
        return web.Response(body=b"".join(events), content_type="text/event-stream")

    return handler


async def read(router, path=CHAT, **payload):
    async with router.post(STREAM | payload, path) as reply:
        lines = (await reply.read()).splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    choices = (choice for event in events for choice in event.get("choices", ()))
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return text, events[-1].get("error", {}).get("message")


async def test_the_next_engine_counts_the_text_and_gets_it_without_its_last_space(router, pair):
    first = breaks_after([chunk("one two three"), chunk(" four\n\n")])
    _, second = await pair([first], streams(chunk("\n"), chunk("\nfive", "stop"), DONE))

    assert await read(router, max_tokens=10) == ("one two three four\n\nfive", None)

    continuation = second.payloads()[-1]
    assert (prefill_of(continuation), continuation["max_tokens"]) == ("one two three four", 6)
    assert (await router.metrics())["moves_total", "default", "a"] == 1


async def test_a_clients_own_prefill_is_carried_on(router, pair):
    _, second = await pair([breaks_after([chunk(" two")])], streams(chunk(" three"), DONE))

    await read(router, messages=[*QUESTION, {"role": "assistant", "content": "one"}])

    assert second.payloads()[-1]["messages"] == [
        *QUESTION,
        {"role": "assistant", "content": "one two"},
    ]


CRASH = b"".join((SAMPLES / "vllm-stream-cut-by-crash.sse").read_bytes().splitlines(True)[-4:])


@pytest.mark.parametrize("last", [CRASH, chunk("", "abort") + DONE], ids=["crash", "abort"])
async def test_an_engines_dying_words_do_not_reach_the_client(router, pair, last):
    await pair([streams(chunk("error"), last)], streams(chunk(" two", "stop"), DONE))

    assert await read(router) == ("error two", None)


@pytest.mark.parametrize("status", ["code", "http_status_code"])
async def test_an_error_that_the_request_has_caused_is_passed_on(router, pair, status):
    error = sse({"error": {"message": "too long", status: 422}})
    _, second = await pair([streams(chunk("one"), error)], streams())

    assert (await read(router), second.bodies) == (("one", "too long"), [])


@pytest.mark.parametrize(
    ("asked", "first", "why"),
    [
        ({}, chunk(tool_calls=[{"index": 0}]), "tool call or reasoning"),
        ({}, chunk(reasoning_content="hm") + chunk("one"), "tool call or reasoning"),
        ({}, chunk("<think>hm"), "tool call or reasoning"),
        ({}, chunk("x" * 101), "over 100 characters"),
        ({}, b"data: [1]\n\n", "unknown form"),
        ({"n": 2}, chunk("one"), "several choices"),
        ({"response_format": {"type": "json_object"}}, chunk("{"), "follow a format"),
        ({"guided_regex": "a+"}, chunk("a"), "follow a format"),
        ({"tool_choice": "required"}, chunk("["), "follow a format"),
    ],
)
async def test_what_cannot_be_continued_safely_ends_with_an_error(
    router, pair, monkeypatch, asked, first, why
):
    monkeypatch.setattr(answer_module, "MOST_CHARACTERS", 100)
    _, second = await pair([breaks_after([first])], streams(DONE))

    assert why in (await read(router, **asked))[1]
    assert not second.bodies


@pytest.mark.parametrize("api", READERS)
async def test_an_engine_that_begins_a_new_turn_is_never_spliced_in(router, join, anthropic, api):
    new_turn = streams(probe=lambda payload: 17 if prefill_of(payload) else 10)
    events = events_of(f"llama-{api}")[:5]
    workers = [
        await join(breaks_after(events), *[new_turn] * 9, serves=OFFER),
        await join(*[new_turn] * 9, serves=OFFER, cur_load=1e6),
    ]

    with pytest.raises((openai.APIError, anthropic.APIError), match="no other engine can continue"):
        await READERS[api](router, anthropic)

    assert sum("stream" in payload for each in workers for payload in each.payloads()) == 1


async def test_a_continuation_that_begins_to_reason_is_stopped(router, pair):
    await pair([breaks_after([chunk("one")])], streams(chunk(reasoning="hm"), chunk("one"), DONE))

    text, error = await read(router)

    assert (text, "began a new answer" in error) == ("one", True)


async def test_a_stream_goes_on_at_the_same_worker_once_it_is_back(router, join):
    away = answers(503, {"error": "loading", "cause": "not_ready"})
    await join(
        breaks_after([chunk("one")]), away, *[streams(chunk(" two"), DONE)] * 4, serves=OFFER
    )

    assert await read(router) == ("one two", None)


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_request_that_kills_engines_is_moved_only_twice(router, join, streaming):
    async def dies(request):
        if "max_tokens" in (await request.json())["payload"]:
            return await streams()(request)
        killed.append(request)
        return await (breaks_after([chunk(" a")]) if streaming else hangs_up)(request)

    killed = []
    for _ in range(5):
        await join(*[dies] * 99, serves=OFFER)

    if streaming:
        text, error = await read(router)
        assert (text, "broke off" in error) == (" a a a", True)
    else:
        assert (await router.chat())[0] == 502
    assert len(killed) == 3


async def test_a_stream_that_is_ended_in_good_order_but_early_goes_on(router, pair):
    await pair([streams(chunk("one"))], streams(chunk(" two", "stop")))

    assert await read(router) == ("one two", None)


async def test_whitespace_that_is_not_repeated_counts_against_the_limit(router, pair):
    first = breaks_after([chunk("one"), chunk("\n"), chunk("\n")])
    await pair([first], streams(chunk("a"), chunk("b"), chunk("c", "length"), DONE))

    assert await read(router, max_tokens=4) == ("one\n\na", None)


@pytest.mark.parametrize(("api", "cut"), [("messages", -2), ("responses", -3)])
async def test_an_answer_that_had_stopped_by_itself_stays_as_it_is(router, pair, api, cut):
    events = events_of(f"vllm-{api}")
    await pair([breaks_after(events[:cut])], goes_on("vllm"))
    asked = {"stream": True, "messages" if api == "messages" else "input": QUESTION}

    async with router.post(asked, f"/v1/{api}") as reply:
        ending = (await reply.read()).removeprefix(b"".join(events[:cut]))

    assert (b"end_turn" in ending, b"response.completed" in ending) == (cut == -2, cut == -3)
    assert not re.search(rb"text_delta|text\.delta|incomplete\b", ending)


async def test_an_answer_never_goes_on_with_another_model(start_router, join):
    router, other = await start_router(GATEWAY_RETRY_SECONDS=0), OFFER | {"models": ["b"]}

    async def comes_back_with_another_model(request):
        await router.report(worker.url, serves=other)
        return await breaks_after([chunk("one")])(request)

    worker = await join(comes_back_with_another_model, to=router, serves=OFFER)

    text, error = await read(router, model="any")

    assert (text, "no worker" in error, len(worker.bodies)) == ("one", True, 1)


async def test_a_probe_that_kills_engines_counts_as_a_move(router, join):
    dies = answers(502, {"error": "the engine broke off", "cause": "engine_unreachable"})
    await join(breaks_after([chunk("one")]), *[dies] * 9, serves=OFFER)
    others = [await join(*[dies] * 9, serves=OFFER, cur_load=1e6) for _ in range(3)]

    assert "broke off" in (await read(router))[1]
    assert sum(len(each.bodies) for each in others) <= 2


async def test_a_client_is_told_not_to_retry_what_has_moved(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0)
    loading = answers(503, {"error": "loading", "cause": "not_ready"})
    await join(hangs_up, *[loading] * 9, to=router, serves=OFFER)

    async with router.post({}) as reply:
        assert (reply.status, reply.headers["X-Should-Retry"]) == (503, "false")


async def test_a_stream_returns_to_its_idle_worker_if_the_others_are_full(router, join):
    one_slot = OFFER | {"concurrency": 1}
    await join(held := Held(), serves=one_slot)
    running = asyncio.create_task(router.chat())
    await until(lambda: held.seen)
    script = breaks_after([chunk("one")]), answers(500), *[streams(chunk(" two"), DONE)] * 4
    await join(*script, serves=one_slot)

    assert await read(router) == ("one two", None)
    running.cancel()


async def test_a_drain_that_runs_out_of_time_moves_its_streams(
    router, join, make_worker, engine, http
):
    async def never_ends(request):
        await (await start_stream(request)).write(chunk("one"))
        worker.process.terminate()
        await asyncio.Event().wait()

    engine.handlers["never"] = never_ends
    worker = make_worker(REPORT_ADDR=router.url, DRAIN_SECONDS=1, MODEL_NAME="a")
    worker.spawn()
    await until_ready(http, router.url, workers=1)
    await join(*[streams(chunk(" two"), DONE)] * 4, serves=OFFER, cur_load=1e6)

    assert await read(router, model="a", handler="never") == ("one two", None)


async def half_a_reply(request):
    stream = web.StreamResponse(headers={"Content-Type": "application/json"})
    await stream.prepare(request)
    await stream.write(b'{"choices": [')
    await asyncio.sleep(0.02)
    request.transport.close()
    return stream


@pytest.mark.parametrize("loses", [hangs_up, half_a_reply, answers(500), answers(502)])
async def test_an_unseen_reply_is_repeated_and_billed_once(
    start_router, join, capsys, caplog, loses
):
    caplog.set_level(logging.INFO)
    router, usage = await start_router(), {"prompt_tokens": 5, "completion_tokens": 7}
    await join(loses, to=router, serves=OFFER)
    await join(answers(200, {"usage": usage}), to=router, serves=OFFER, cur_load=1e6)

    assert await router.chat() == (200, {"usage": usage})

    assert await router.usage() == {"default": [1, 5, 7]}
    await router.__aexit__()
    assert '"moves":1' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("offer", "path", "payload"),
    [
        (serving("a"), CHAT, {}),
        (OFFER, "/v1/responses", {"tools": [{"type": "mcp"}]}),
    ],
)
async def test_work_that_may_have_effects_never_runs_twice(router, join, offer, path, payload):
    await join(hangs_up, serves=offer)
    second = await join(serves=offer, cur_load=1e6)

    assert ((await router.call(path, payload))[0], second.bodies) == (502, [])


async def test_only_whole_events_pass_and_each_at_once(router, join):
    async def trickles(request):
        stream = await start_stream(request)
        await stream.write(chunk("one") + chunk("two")[:9])
        await may_go_on.wait()
        await stream.write(chunk("two")[9:] + DONE)
        return stream

    may_go_on = asyncio.Event()
    await join(trickles, serves=OFFER)

    async with router.post(STREAM) as reply:
        assert await reply.content.readany() == chunk("one")
        may_go_on.set()
        assert await reply.read() == chunk("two") + DONE
