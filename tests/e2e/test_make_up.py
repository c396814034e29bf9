"""`make up` off its main path: without Docker, with other settings, and when it cannot succeed."""

import socket

import pytest

from tests.support.stack import stack_in
from tests.support.waiting import HOST, is_listening


def test_without_docker_the_real_engine_runs_as_a_local_process(state_dir):
    no_docker = {"DOCKER_HOST": f"unix://{state_dir}/absent.sock", "ROUTER_API_KEY": "k"}
    with stack_in(state_dir, {}, **no_docker) as stack:
        (state_dir / ".cache/workergate").mkdir(parents=True)
        (state_dir / ".cache/workergate/.has_benchmark").write_text("50")  # it takes long

        printed = stack.make("up")

        assert "No Docker engine answers" in printed
        ask = printed.strip().splitlines()[-1]
        assert "Paris" in stack.shell(f"unset ROUTER_API_KEY; {ask} --max-tokens 16")
        token = stack.shell(".venv/bin/workergate key --master-token").strip()
        assert token == (state_dir / ".cache/workergate/master-token").read_text()
        stack.make("down")
        assert not any(map(is_listening, stack.ports.values()))


@pytest.mark.docker
async def test_a_profile_of_ones_own_runs_with_tls_and_a_state_folder(tmp_path, http):
    settings = {
        "BACKEND": "hello_world",
        "ENGINE_PROFILE": "./local/mine.yaml",
        "STATE_DIR": "my state",
        "MODEL_LOG": "/var/log/mine.log",
        "USE_SSL": "Yes",
        "DRAIN_SECONDS": "7.5",
    }
    with stack_in(tmp_path, settings) as stack:
        (tmp_path / "local/mine.yaml").write_text("extends: hello_world\nscore: 321\n")

        stack.make("up")

        async with http.get(f"http://{HOST}:{stack.ports['STATUS_PORT']}/status") as reply:
            status = await reply.json()
        async with http.get(reply.url, headers={"Host": "example.com"}) as foreign:
            assert foreign.status == 403
        assert status["score"] == 321
        assert status["url"] == f"https://{HOST}:{stack.ports['WORKER_PORT']}"
        stack.shell(".venv/bin/workergate load -n 1 --scale 0.02")
        key = stack.shell(".venv/bin/workergate key").strip()
        assert (tmp_path / "my state/router-api-key").read_text() == key
        stack.compose(
            "exec", "proxy", "healthcheck", str(stack.ports["WORKER_PORT"]), "/ping", "pong"
        )


@pytest.mark.docker
async def test_an_address_beyond_loopback_gets_tls_and_the_gateway_still_serves(tmp_path, http):
    settings = {"BACKEND": "hello_world", "PUBLIC_IPADDR": "192.0.2.7", "BENCHMARK_SECONDS": 2}
    settings |= {"SHARED_KEY": "sk-shared-0123456789", "ROUTER_API_KEY": "$SHARED_KEY"}
    with stack_in(tmp_path, settings) as stack:
        stack.make("up")

        async with http.get(f"http://{HOST}:{stack.ports['STATUS_PORT']}/status") as reply:
            assert (await reply.json())["url"].startswith("https://192.0.2.7:")
        async with http.post(
            f"{stack.router_url}/generate",
            json={"prompt": "one two", "max_response_tokens": 5},
            headers={"Authorization": "Bearer sk-shared-0123456789"},
        ) as reply:
            assert (await reply.json())["text"] == "two one"
        assert "sk-shared" not in stack.compose("exec", "engine", "env")
        for service, folder in (("reporter", "/state"), ("redis", "/data")):
            open_files = ("find", folder, "-mindepth", "1", "-perm", "/077")
            assert stack.compose("exec", service, *open_files) == ""


@pytest.mark.docker
def test_an_engine_that_cannot_load_is_reported_instead_of_awaited(tmp_path):
    with stack_in(tmp_path, {"LLAMA_MODEL": "local/broken.gguf"}) as stack:
        (tmp_path / "local/broken.gguf").write_text("not a model")

        assert "Error: the worker has failed: the model log says" in stack.make("up", status=2)
        assert "the model log says" in stack.shell(".venv/bin/workergate status", status=1)


@pytest.mark.docker
def test_a_port_that_is_taken_is_named(tmp_path):
    with stack_in(tmp_path, {"BACKEND": "null"}) as stack:
        with socket.create_server((HOST, stack.ports["ROUTER_PORT"])):
            assert f"{HOST}:{stack.ports['ROUTER_PORT']}" in stack.make("up", status=2)

        assert "The worker is ready" in stack.make("up")
        assert "engine" not in stack.compose("ps", "--all", "--services")
