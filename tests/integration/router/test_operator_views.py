"""`workergate usage`, the fleet in `workergate status`, and the fleet's page in a real browser."""

import csv
import json
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.router import API_KEY, Router, answers, serving
from tests.support.waiting import until

RED = "sk-red-0123456789"
MARKUP = "<img src=x onerror=\"document.title='ran'\">"
COUNTED = {"choices": [], "usage": {"prompt_tokens": 700, "completion_tokens": 50}}


@pytest.fixture
async def router(state_dir, http):
    (state_dir / "router-keys").write_text(f"red={RED}\n")
    (state_dir / "teams.yaml").write_text("red: {share: 3, tokens_per_month: 9000}\n")
    async with Router(state_dir, http) as running:
        yield running


async def chat_as_red(router):
    assert (await router.call("/v1/chat/completions", {}, {"x-api-key": RED}))[0] == 200


async def test_usage_prints_the_routers_rows_in_each_form(router, join):
    await join(answers(200, COUNTED), answers(200, COUNTED))
    await chat_as_red(router)
    await router.chat()
    _, served = await router.call("/v1/usage")

    async def printed(*options, **env):
        return (await router.command("usage", *options, **env)).stdout

    assert json.loads(await printed("--json")) == served
    assert (await printed()).splitlines()[-1].split()[:5] == ["Total", "2", "1,400", "0", "100"]
    [row] = csv.DictReader((await printed("--csv", "--team", "Red")).splitlines())
    assert (row["key"], row["model"], row["input_tokens"]) == ("red", "a", "700")
    assert "default" not in await printed(ROUTER_API_KEY=RED)
    assert json.loads(await printed("--json", "--to", "2020-01-31"))["data"] == []


async def test_status_shows_the_fleet_where_only_a_router_runs(router, join):
    empty = await router.command("status")
    assert (empty.returncode, "no worker has joined" in empty.stdout) == (1, True)
    await join()
    await join(error_msg="out of \x1b[2Jmemory")

    shown = await router.command("status")

    assert shown.returncode == 0
    assert "1 of 2 workers ready" in shown.stdout
    assert r"out of \x1b[2Jmemory" in shown.stdout
    assert "9,000 tokens a month" in shown.stdout
    assert API_KEY not in shown.stdout
    assert len(json.loads((await router.command("status", "--json")).stdout)["workers"]) == 2
    assert "`default`" in (await router.command("status", ROUTER_API_KEY=RED)).stderr


async def test_a_ready_fleet_does_not_hide_that_this_machines_worker_is_silent(router, join):
    await join()

    bundled = await router.command("status", BACKEND="vllm")
    remote = await router.command("status", BACKEND="vllm", REPORT_ADDR=router.url)

    assert (bundled.returncode, "1 of 1 workers ready" in bundled.stdout) == (1, True)
    assert "start the worker" in bundled.stderr
    assert (remote.returncode, remote.stdout) == (1, "")


async def test_status_shows_a_worker_and_then_its_routers_fleet(start_bundle):
    worker = await start_bundle()

    async def shown():
        done = await worker.command("status")
        return done.returncode == 0 and done.stdout

    own, fleet = (await until(shown)).split("\n\n")[:2]
    assert (own.split()[:2], "1 of 1 workers ready" in fleet) == (["State", "ready"], True)
    assert json.loads((await worker.command("status", "--json")).stdout)["ready"]


@pytest.mark.parametrize("command", ["status", "usage"])
async def test_no_key_is_made_where_no_router_has_run(state_dir, http, command):
    done = await Router(state_dir, http).command(command, ROUTER_API_KEY=None)

    assert (done.returncode, list(state_dir.iterdir())) == (1, [])


async def test_the_page_needs_the_operators_key_and_follows_the_fleet(router, join):
    await join(answers(200, COUNTED), answers(200, COUNTED), serves=serving(MARKUP))
    await join(error_msg=MARKUP, serves=serving(MARKUP))
    await chat_as_red(router)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        expect.set_options(timeout=30_000)
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))

        await page.goto(router.url)
        for key, refusal in (("a-wrong-key", "wrong"), (RED, "another team")):
            await page.locator("#key").fill(key)
            await page.keyboard.press("Enter")
            await expect(page.locator("#refusal")).to_contain_text(refusal)
        await page.goto(f"{router.url}/#key={API_KEY}")
        await expect(page.locator("#state")).to_have_text("1 of 2 ready")
        await expect(page.locator("#teams tr", has_text="red")).to_contain_text("750 of 9K")
        await expect(page.locator("#workers tr", has_text="failed")).to_contain_text(MARKUP)
        await expect(page.locator("#models")).to_contain_text(MARKUP)
        await router.submit({"route": "/v1/completions"}, {"x-api-key": RED}, max_tokens=1)
        await expect(page.locator("#tiles")).to_contain_text("Queued jobs")
        await expect(page.locator("#teams tr", has_text="red")).to_contain_text("queued")
        await page.locator("#measure").select_option("input_tokens")
        await expect(page.locator("#daily rect")).to_contain_text("red: 700")
        await chat_as_red(router)
        await expect(page.locator("#live-legend")).to_contain_text("red")
        await router.__aexit__()
        await expect(page.locator("#state")).to_have_text("the router does not answer")

        assert (errors, await page.locator("img").count(), "key" in page.url) == ([], 0, False)
