"""The real clients through the gateway, to a fleet of three real vLLMs with different models."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from scripts.cache import cached_directory, run
from tests.support.real_engines import LOADING_S, MODEL, Vllm
from tests.support.router import API_KEY
from tests.support.waiting import until
from workergate.runtime.paths import CONFIG_DIR

pytestmark = pytest.mark.timeout(2400)

EMBEDDER, TRANSCRIBER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
GUIDELLM = "guidellm==0.8.1"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}


def guidellm_command():
    def install(directory):
        uv = (Path(sys.executable).with_name("uv"), "--quiet", "--system-certs", "--no-cache")
        run(*uv, "venv", directory)
        run(*uv, "pip", "install", "--python", directory, GUIDELLM)

    return cached_directory(GUIDELLM.replace("==", "-"), install) / "bin/guidellm"


@pytest.fixture
async def router_url(make_worker):
    fleet = [
        (MODEL, 4096, "--enable-auto-tool-choice --tool-call-parser hermes", None),
        (EMBEDDER, 256, "", "/v1/embeddings"),
        (TRANSCRIBER, 448, "", "/v1/audio/transcriptions"),
    ]
    with contextlib.ExitStack() as stack:
        workers = []
        for model, context, more, routes in fleet:
            stack.callback((engine := Vllm()).kill)
            url = workers[0].router_url if workers else None
            settings = {"MODEL_NAME": None, "REPORT_ADDR": url, "ROUTER_API_KEY": API_KEY}
            workers.append(
                worker := make_worker(engine, score=100, OPENAI_ROUTES=routes, **settings)
            )
            worker.with_bare_score()  # made-up costs would misjudge a real engine
            engine.start(worker.model_log, model, context, more)
            worker.spawn()
        await until(
            lambda: all("the control plane knows" in each.output() for each in workers), LOADING_S
        )
        yield workers[0].router_url


async def use_openai(client):
    assert {model.id async for model in client.models.list()} == {MODEL, EMBEDDER, TRANSCRIBER}
    chat = {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 96}
    same_id = {"extra_headers": {"X-Request-Id": "twice"}}
    for reply in await asyncio.gather(
        *(client.chat.completions.create(**chat, **same_id) for _ in range(2))
    ):
        assert "Paris" in reply.choices[0].message.content
        assert "twice" in reply.id

    weather = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    reply = await client.chat.completions.create(**chat, tools=[weather], tool_choice=weather)
    assert reply.choices[0].message.tool_calls[0].function.name == "weather"

    asked = {"model": MODEL, "temperature": 0, "max_output_tokens": 16}
    first = await client.responses.create(**asked, input=QUESTION)
    follow_up = {"input": "And of Italy?", "previous_response_id": first.id}
    events = [e async for e in await client.responses.create(**asked, **follow_up, stream=True)]
    assert "Paris" in first.output_text
    assert events[-1].response.usage.input_tokens > first.usage.total_tokens

    vectors = await client.embeddings.create(model=EMBEDDER, input=["one", "two"])
    assert [len(each.embedding) for each in vectors.data] == [384, 384]

    clip = CONFIG_DIR / "engines/speech.wav"
    heard = await client.audio.transcriptions.create(model=TRANSCRIBER, file=clip, language="en")
    print("heard:", heard.text)
    assert len(heard.text.split()) > 3


async def use_anthropic(client):
    asked = {"model": MODEL, "messages": QUESTION}
    prompt = (await client.messages.count_tokens(**asked)).input_tokens
    async with client.messages.stream(**asked, max_tokens=16, extra_body={"temperature": 0}) as s:
        reply = await s.get_final_message()
    assert "Paris" in reply.content[0].text
    assert reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0) == prompt
    with pytest.raises(anthropic.NotFoundError, match=MODEL):
        await client.messages.create(**asked | {"model": "other"}, max_tokens=16)


async def test_openai_anthropic_and_guidellm(router_url, tmp_path):
    async with openai.AsyncOpenAI(base_url=f"{router_url}/v1", api_key=API_KEY) as client:
        await use_openai(client)
    async with anthropic.AsyncAnthropic(base_url=router_url, api_key=API_KEY) as client:
        await use_anthropic(client)

    report = tmp_path / "report.json"
    options = (
        f"run --backend kind=openai_http,target={router_url},api_key={API_KEY},model={MODEL} "
        "--data kind=synthetic_text,prompt_tokens=64,output_tokens=16 "
        "--profile kind=concurrent,streams=4 --constraint kind=max_requests,count=20 "
        f"--output kind=json,path={report} --disable-console-interactive"
    )
    await asyncio.to_thread(run, guidellm_command(), *options.split())
    totals = json.loads(report.read_text())["benchmarks"][0]["metrics"]["request_totals"]
    print("GuideLLM:", totals)
    assert (totals["successful"], totals["errored"]) == (20, 0)
