import pytest

from tests.support.waiting import HOST, free_port


def failures(result):
    return [
        " ".join(line.split()) for line in result.stdout.splitlines() if line.startswith("FAIL")
    ]


async def test_a_sound_worker_passes_and_is_given_no_job(make_worker, engine):
    engine.key = "right"
    worker = await make_worker(ENGINE_API_KEY="right").start()

    result = await worker.command("doctor")

    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 9
    assert (result.returncode, engine.tokens) == (0, 0)


@pytest.mark.parametrize(
    ("change", "subject", "words"),
    [
        (
            {"MODEL_SERVER_URL": "http://{closed}"},
            "engine",
            "set MODEL_SERVER_URL to its address and port",
        ),
        ({"ENGINE_API_KEY": "wrong"}, "engine key", "refuses ENGINE_API_KEY"),
        ({"ENGINE_API_KEY": ""}, "engine key", "needs a key"),
        (
            {"MODEL_LOG": "/no/such.log"},
            "log",
            "No such file or directory; send the engine's output",
        ),
        ({"REDIS_URL": "redis://{closed}"}, "Redis", "stopped or unreachable"),
        ({"REPORT_ADDR": "http://{closed}"}, "control plane", "check REPORT_ADDR"),
        ({"ENGINE_METRICS_KEY": "wrong", "KV_CEILING": "0.9"}, "metrics", "the key was refused"),
        ({"BACKEND": "vlmm"}, "profile", "vllm"),
        ({"WORKER_PORT": "x"}, "settings", "WORKER_PORT is 'x'"),
    ],
)
async def test_the_cause_and_its_fix_are_named(make_worker, engine, change, subject, words):
    engine.key, closed = "right", f"{HOST}:{free_port()}"
    env = {name: value.format(closed=closed) for name, value in change.items()}

    result = await make_worker(ENGINE_API_KEY="right").command("doctor", **env)

    (failure,) = failures(result)
    assert failure.startswith(f"FAIL {subject} ")
    assert words in failure
    assert (result.returncode, result.stderr) == (1, "")


async def test_a_running_workers_frozen_redis_is_named(worker):
    worker.service("redis-server").suspend()

    result = await worker.command("doctor")

    assert any(line.startswith("FAIL Redis it is stopped") for line in failures(result))
