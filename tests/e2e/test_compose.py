"""`make up` with the real compose.yaml and the real llama.cpp, called by the real clients."""

import contextlib
import json
import re

import docker
import pytest
from openai import AsyncOpenAI

from tests.support.router import vast_client
from tests.support.stack import stack_in
from tests.support.waiting import HOST, until

pytestmark = pytest.mark.docker

ROUTE = "/v1/chat/completions"
CHAT = {
    "model": "any",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 16,
    "temperature": 0,
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    settings = {"BENCHMARK_SECONDS": 10, "BACKEND": "Llama", "ENGINE_API_KEY": "'pa$s w0rd'"}
    with stack_in(tmp_path_factory.mktemp("compose"), settings) as stack:
        stack.printed = stack.make("up")
        stack.key = stack.shell(".venv/bin/workergate key").strip()
        yield stack


@pytest.fixture
def containers(stack):
    with contextlib.closing(docker.from_env()) as client:
        label = f"com.docker.compose.project={stack.project}"
        found = client.containers.list(filters={"label": label})
        yield {container.labels["com.docker.compose.service"]: container for container in found}


def test_the_printed_command_gets_an_answer(stack):
    assert "Paris" in stack.shell(stack.printed.strip().splitlines()[-1] + " --max-tokens 16")


def test_the_engine_cannot_reach_redis_by_name_or_by_address(containers):
    (network,) = containers["redis"].attrs["NetworkSettings"]["Networks"].values()

    def reaches(service, host):
        connect = ["timeout", "3", "bash", "-c", f"exec 3<>/dev/tcp/{host}/6379"]
        return containers[service].exec_run(connect).exit_code == 0

    for host in ("redis", network["IPAddress"]):
        assert (reaches("proxy", host), reaches("engine", host)) == (True, False)


async def test_vasts_client_gets_answers_whole_streamed_and_in_a_session(stack):
    async with vast_client(stack.router_url, stack.key) as client:
        endpoint = await client.get_endpoint("local")
        whole = await endpoint.request(ROUTE, CHAT, timeout=120)
        stream = await endpoint.request(ROUTE, CHAT | {"stream": True}, stream=True, timeout=120)
        choices = [choice async for event in stream["response"] for choice in event["choices"]]
        async with await endpoint.session(timeout=120) as session:
            in_session = await session.request(ROUTE, CHAT)
        (worker,) = await endpoint.get_workers()

    assert "Paris" in whole["response"]["choices"][0]["message"]["content"]
    assert "Paris" in "".join(choice["delta"].get("content") or "" for choice in choices)
    assert "Paris" in in_session["response"]["choices"][0]["message"]["content"]
    assert worker.measured_perf > 0


def test_a_job_is_left_and_fetched_from_the_terminal(stack):
    job = ".venv/bin/workergate job"
    name = stack.shell(f"echo '{json.dumps(CHAT)}' | {job} run --detach {ROUTE} -").strip()

    assert "Paris" in stack.shell(f"{job} follow {name}")


async def test_the_openai_client_is_served_through_the_gateway(stack):
    async with AsyncOpenAI(base_url=f"{stack.router_url}/v1", api_key=stack.key) as client:
        models = await client.models.list()
        reply = await client.chat.completions.create(**CHAT)

    assert "SmolLM2" in models.data[0].id
    assert "Paris" in reply.choices[0].message.content


async def test_responses_are_served_whole_and_streamed(stack):
    asked = {"model": "any", "input": CHAT["messages"], "max_output_tokens": 16, "temperature": 0}
    async with AsyncOpenAI(base_url=f"{stack.router_url}/v1", api_key=stack.key) as client:
        whole = await client.responses.create(**asked)
        events = [event async for event in await client.responses.create(**asked, stream=True)]

    assert "Paris" in whole.output_text
    assert "Paris" in events[-1].response.output_text


async def test_anthropics_client_is_served_and_its_tokens_are_counted(stack, http, anthropic):
    async def counted(kind):
        async with http.get(f"{stack.router_url}/metrics?api_key={stack.key}") as reply:
            found = re.search(f'kind="{kind}".*source="engine"}} (.*)', await reply.text())
        return float(found[1]) if found else 0

    asked, cold = {"model": "any", "messages": CHAT["messages"]}, {"temperature": 0}
    before = await counted("prompt"), await counted("answer")
    async with anthropic.AsyncAnthropic(base_url=stack.router_url, api_key=stack.key) as client:
        prompt = (await client.messages.count_tokens(**asked)).input_tokens
        whole = await client.messages.create(**asked, max_tokens=16, extra_body=cold)
        async with client.messages.stream(**asked, max_tokens=16, extra_body=cold) as stream:
            streamed = await stream.get_final_message()

    assert "Paris" in whole.content[0].text
    assert "Paris" in streamed.content[0].text
    assert await counted("prompt") - before[0] == 2 * prompt
    answers = whole.usage.output_tokens + streamed.usage.output_tokens
    assert await counted("answer") - before[1] == answers


def test_status_and_load_work_from_the_checkout(stack):
    assert "ready" in stack.shell(".venv/bin/workergate status")
    stack.shell(".venv/bin/workergate load -n 1 --scale 0.02")


async def test_six_containers_are_healthy_bounded_and_not_root(containers):
    def all_healthy():
        for container in containers.values():
            container.reload()
        return {container.health for container in containers.values()} == {"healthy"}

    await until(all_healthy, 90, pause_s=0.5)
    assert containers.keys() == {"engine", "redis", "proxy", "reporter", "bencher", "router"}
    for container in containers.values():
        assert int(container.exec_run("id -u").output) != 0
        assert container.attrs["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
        assert container.attrs["HostConfig"]["LogConfig"]["Config"]["max-size"]


def test_nothing_is_published_beyond_loopback_and_redis_and_the_engine_not_at_all(containers):
    published = {
        name: [binding["HostIp"] for port in container.ports.values() for binding in port or ()]
        for name, container in containers.items()
    }

    assert published == {"engine": [], "redis": [], "bencher": []} | {
        name: [HOST] for name in ("proxy", "reporter", "router")
    }


def test_the_engine_wants_its_key_exactly_as_it_was_typed(containers):
    def metrics_status(key):
        curl = ["curl", "-so/dev/null", "-w%{json}", "-H", f"Authorization: Bearer {key}"]
        output = containers["engine"].exec_run([*curl, "127.0.0.1:18000/metrics"]).output
        return json.loads(output)["http_code"]

    assert (metrics_status("pa$s w0rd"), metrics_status("pa w0rd")) == (200, 401)


def test_a_health_check_fails_on_the_wrong_answer_and_on_none(stack, containers):
    def passes(*arguments):
        return containers["proxy"].exec_run(["healthcheck", *map(str, arguments)]).exit_code == 0

    assert passes(stack.ports["WORKER_PORT"], "/ping", "pong")
    assert not passes(stack.ports["WORKER_PORT"], "/ping", "something else")
    assert not passes(stack.ports["STATUS_PORT"], "/ping", "pong")


def test_down_removes_the_containers_and_up_keeps_the_key_and_the_score(stack):
    stack.make("down")
    assert stack.compose("ps", "--all", "--quiet") == ""
    assert not (stack.directory / ".stack.env").exists()

    stack.make("up")

    assert stack.shell(".venv/bin/workergate key").strip() == stack.key
    assert "benchmark:" not in stack.compose("logs", "bencher")
