"""WORKER_REPO: which commit is taken, and which file. tests/e2e installs and runs one."""

import asyncio
import base64

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from scripts.cache import run
from tests.support.checkout import commit
from workergate.errors import SetupError
from workergate.settings import read_settings
from workergate_cli.hosting import repository as hosting


@pytest.fixture
def origin(tmp_path):
    """worker.py holds "tagged" at v1, "side" on that branch, and "newest" on the default one."""
    folder = tmp_path / "origin"
    run("git", "init", "--initial-branch", "trunk", folder)
    publish(folder, "tagged")
    run("git", "-C", folder, "tag", "--no-sign", "v1")
    run("git", "-C", folder, "checkout", "-b", "side")
    publish(folder, "side")
    run("git", "-C", folder, "checkout", "trunk")
    publish(folder, "newest")
    return folder


@pytest.fixture
def fetch(tmp_path, origin, monkeypatch):
    monkeypatch.setattr(hosting, "create_environment", lambda *_: "python")
    monkeypatch.setattr(hosting, "install", lambda *_, **__: None)

    (tmp_path / "worker-env").mkdir()

    def fetched(**variables):
        given = {"WORKER_REPO": str(origin), "STATE_DIR": str(tmp_path)} | variables
        repository = hosting.Repository(read_settings(given))
        repository.install()
        return repository

    return fetched


def publish(folder, text, name="worker.py"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    commit(folder)


def test_a_branch_a_tag_and_a_commit_are_found(fetch, origin):
    first = run("git", "-C", origin, "rev-parse", "--short", "v1").strip()

    found = [fetch(WORKER_REF=ref).worker_file().read_text() for ref in ("", " side", "v1", first)]

    assert found == ["newest", "side", "tagged", "tagged"]


def test_code_that_has_served_is_kept_and_other_code_is_fetched_again(fetch, origin):
    (fetch().folder / "weights").write_text("downloaded")
    publish(origin, "mended")
    fetch().mark_as_working()
    publish(origin, "later")

    assert fetch().worker_file().read_text() == "mended"
    assert (fetch().folder / "weights").read_text() == "downloaded"


def test_the_file_is_looked_for_in_the_order_of_vasts_script(fetch, origin, monkeypatch):
    monkeypatch.setenv("BACKEND", "mine")
    names = ["worker.py", "workers/mine/worker.py", "workers/mine/server.py"]
    for name in names:
        publish(origin, name, name)

    for name in names:
        assert fetch().worker_file().read_text() == name
        (origin / name).unlink()
        commit(origin)
    with pytest.raises(SetupError, match=r"holds no worker\.py or workers/mine/worker\.py"):
        fetch().worker_file()


def test_a_wrong_name_is_named_without_its_password(fetch):
    with pytest.raises(SetupError, match="WORKER_REF is '--absent', which is no branch"):
        fetch(WORKER_REF="--absent")
    with pytest.raises(SetupError, match="cannot fetch WORKER_REPO") as raised:
        fetch(WORKER_REPO="http://me:hidden@127.0.0.1:1/mine.git")
    assert "hidden" not in str(raised.value)


@pytest.mark.parametrize(("kind", "ref"), [("heads", "side"), ("tags", "v1")])
def test_a_ref_that_is_gone_is_not_taken_from_an_earlier_fetch(fetch, origin, kind, ref):
    fetch(WORKER_REF=ref)
    run("git", "-C", origin, "update-ref", "-d", f"refs/{kind}/{ref}")

    with pytest.raises(SetupError, match="no branch, tag or commit"):
        fetch(WORKER_REF=ref)


@pytest.mark.parametrize(
    ("typed", "login"),
    [("me:hidden%40%24x", b"me:hidden@$x"), ("hidden", b"hidden:")],
)
async def test_a_login_reaches_the_server_but_no_processs_arguments(fetch, origin, typed, login):
    arguments = []

    async def serve(request):
        arguments.extend(p.info["cmdline"] or () for p in psutil.process_iter(["cmdline"]))
        if request.headers.get("Authorization") != f"Basic {base64.b64encode(login).decode()}":
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        return web.FileResponse(origin / ".git" / request.match_info["path"])

    run("git", "-C", origin, "update-server-info")
    application = web.Application()
    application.router.add_get("/{path:.*}", serve)
    async with TestServer(application) as server:
        address = f"{server.host}:{server.port}"
        repository = await asyncio.to_thread(fetch, WORKER_REPO=f"http://{typed}@{address}/")

    of_git = [" ".join(words) for words in arguments if address in " ".join(words)]
    assert repository.worker_file().read_text() == "newest"
    assert of_git
    assert not [line for line in of_git if "hidden" in line]
    assert repository.folder.stat().st_mode & 0o077 == 0
