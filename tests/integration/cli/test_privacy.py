"""What the worker's children are given, and what other users can read in STATE_DIR."""

import os
import sys

import pytest

import worker as script
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import MASTER_TOKEN, WORKERGATE
from workergate_cli.hosting.environment import create_environment, run_step
from workergate_cli.launch.container import prepare

KEY = "the-routers-own-key"
SECRETS = {
    "MASTER_TOKEN": MASTER_TOKEN,
    "ROUTER_API_KEY": KEY,
    "SHARED_KEY": KEY,
    "VAST_API_KEY": "the-accounts-key",
    "PYWORKER_REPO": "https://a-token@git.example/workergate",
}
URLS = {"REDIS_URL": "redis://:a-password@redis", "WORKER_REPO": "https://token@git.example/mine"}


def secrets_in(text):
    return [name for name, secret in (SECRETS | URLS).items() if secret in str(text)]


async def test_a_launched_engine_and_redis_get_no_secret_and_write_nothing_readable(make_worker):
    worker = make_worker(
        BACKEND=None,
        MODEL_LOG=None,
        MODEL_SERVER_URL=f"http://{HOST}:{free_port()}",
        ENGINE_PROFILE="mine/mine.yaml",
        BENCHMARK_SECONDS=1,
        HF_TOKEN="the-engines",
        **SECRETS,
    )
    (state := worker.directory / "state").mkdir(0o755)
    worker.env["STATE_DIR"] = state
    await worker.command("init", "mine")

    worker.spawn(["sh", "-c", 'umask 022 && exec "$@"', "sh", *WORKERGATE, "up"])
    await until(worker.control_plane.is_ready, 60)

    (engine,) = (each for each in worker.processes() if "server.py" in each.cmdline())
    assert engine.environ()["HF_TOKEN"] == "the-engines"
    assert not secrets_in([engine.environ(), engine.parent().environ()])
    assert not secrets_in(worker.service("redis-server").environ())
    assert {"engine.log", ".has_benchmark", "up.lock"} <= {path.name for path in state.iterdir()}
    assert [path.name for path in state.rglob("*") if path.stat().st_mode & 0o077] == []


async def test_redis_data_of_an_earlier_release_is_closed(make_worker):
    worker = make_worker()
    (data := worker.directory / "appendonlydir").mkdir()
    data.chmod(0o755)

    worker.spawn()

    await until(lambda: data.stat().st_mode & 0o777 == 0o700)


async def test_a_hosted_file_gets_no_secret_and_its_default_replaces_none(make_worker):
    worker = make_worker(WORKER_FILE="file.py", **SECRETS)
    (worker.directory / "file.py").write_text(
        "import os\nprint('token:', os.environ.setdefault('MASTER_TOKEN', 'default'), os.environ)"
    )

    worker.spawn()

    await until(lambda: "token:" in worker.output() and "})" in worker.output(), 60)
    assert not secrets_in(worker.output())
    assert "token: default" not in worker.output()


def test_an_images_engine_gets_no_secret_but_may_share_the_routers_key():
    given = SECRETS | URLS | {"MODEL_NAME": "m"}

    assert not secrets_in(prepare("vllm", dict(given)).environment)
    assert prepare("vllm", given | {"ENGINE_API_KEY": KEY}).environment["VLLM_API_KEY"] == KEY


def test_installers_get_no_secret(monkeypatch, tmp_path):
    for name, secret in (SECRETS | URLS | {"PIP_OWN": "kept"}).items():
        monkeypatch.setenv(name, secret)

    script.run("sh", "-c", 'env >"$0"', tmp_path / "seen")

    for seen in (run_step("look", "env"), (tmp_path / "seen").read_text()):
        assert "PIP_OWN=kept" in seen
        assert not secrets_in(seen)


@pytest.mark.parametrize("by_uv", [True, False])
def test_an_environment_of_packages_is_private(tmp_path, monkeypatch, by_uv):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) if by_uv else "")  # noqa: PTH120

    create_environment(tmp_path / "env", sys.executable, *([] if by_uv else ["--without-pip"]))

    assert (tmp_path / "env").stat().st_mode & 0o777 == 0o700
