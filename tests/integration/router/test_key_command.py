"""`workergate key add`, `remove` and `list`, on the file of a running router."""

import asyncio
import os
import stat

import pytest

from tests.support.router import API_KEY, Router

RED, BLUE = "sk-red-0123456789-aaaa", "sk-blue-0123456789-bbbb"


@pytest.fixture
def file(state_dir):
    return state_dir / "router-keys"


@pytest.fixture
def key(state_dir, http):
    """Runs `workergate key …` with the settings of a router that has not started."""
    stopped = Router(state_dir, http)
    return lambda *arguments, **env: stopped.command("key", *arguments, **env)


async def status_with(router, secret):
    return (await router.call("/v1/models", headers={"x-api-key": secret}))[0]


async def test_a_key_is_rotated_and_each_change_holds_when_the_command_ends(router, file):
    added = await asyncio.gather(*(router.command("key", "add", name) for name in ("Red", "red")))
    old, new = (done.stdout.removesuffix("\n") for done in added)
    assert [await status_with(router, old), await status_with(router, new)] == [200, 200]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    listed = (await router.command("key", "list")).stdout
    rows = {tuple(line.split()[:2]) for line in listed.splitlines()[1:]}
    assert rows == {("default", API_KEY[-4:]), ("red", old[-4:]), ("red", new[-4:])}
    assert not any(secret[-5:] in listed for secret in (old, new, API_KEY))

    assert (await router.command("key", "remove", "red", "--ending", old[-8:])).returncode == 0
    assert [await status_with(router, old), await status_with(router, new)] == [401, 200]
    assert (await router.command("key")).stdout == f"{API_KEY}\n"


async def test_everything_else_about_the_file_survives(key, file, state_dir):
    start, kept = b"\xef\xbb\xbf", b"# caf\xe9\r\n\r\nwrong \xff line\r\n" + f"blue={BLUE}".encode()
    real = state_dir / "elsewhere"
    real.write_bytes(start + f" RED : '{RED}' # ours\r\n".encode() + kept)
    real.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(real, 12345, 12345)
    before = real.stat()
    file.symlink_to(real)

    await key("add", "red")
    removed = await key("remove", "red")

    assert real.read_bytes() == start + kept + b"\r\n"
    assert (real.stat().st_mode, real.stat().st_uid) == (before.st_mode, before.st_uid)
    assert file.is_symlink()
    assert "line 4 is skipped" in removed.stderr


@pytest.mark.parametrize("arguments", [("list",), ("remove", "red")])
async def test_a_teams_key_is_not_taken_for_the_routers_own(key, file, arguments):
    file.write_text(f"red={RED}\n")

    done = await key(*arguments, ROUTER_API_KEY=RED)

    assert (done.returncode, done.stdout) == (1, "")
    assert "a key of the team red" in done.stderr
    assert "unset ROUTER_API_KEY" in done.stderr


async def test_commands_that_run_at_once_lose_no_key(key, file):
    added = await asyncio.gather(*(key("add", f"team{number}") for number in range(6)))

    lines = {f"team{number}={done.stdout.strip()}" for number, done in enumerate(added)}
    assert set(file.read_text().splitlines()) == lines


@pytest.mark.parametrize(
    ("more", "arguments", "said"),
    [
        ("", ("add", "a=b"), "letters, digits"),
        ("", ("remove", "blue"), "no key of blue"),
        ("", ("remove", "default"), "set ROUTER_API_KEY"),
        ("", ("remove", "red", "--ending", ""), "is empty"),
        ("red=sk-another-aaaa", ("remove", "red", "--ending", "aaaa"), "2 keys of red"),
        ("red=short", ("remove", "red"), "would keep a key of red valid"),
        (f"blue={RED}", ("remove", "red"), "would keep a key of red valid"),
    ],
)
async def test_a_refused_change_leaves_the_file_alone(key, file, more, arguments, said):
    file.write_text(text := f"red={RED}\n{more}")

    done = await key(*arguments)

    assert (done.returncode > 0, done.stdout, file.read_text()) == (True, "", text)
    assert said in done.stderr


async def test_a_read_only_file_is_named(key, file):
    file.touch(0o400)

    done = await key("add", "red")

    assert (done.returncode, done.stdout, file.read_text()) == (1, "", "")
    assert "is read-only" in done.stderr


async def test_a_file_that_the_running_router_does_not_read_is_noticed(router, state_dir):
    done = await router.command("key", "add", "red", ROUTER_KEYS_FILE=state_dir / "another")

    assert "seems to read another file" in done.stderr


async def test_listing_makes_no_file(key, state_dir):
    done = await key("list", ROUTER_API_KEY=None)

    assert (done.returncode, done.stdout, list(state_dir.iterdir())) == (0, "", [])
