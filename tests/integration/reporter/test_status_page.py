"""The live page, in a real browser."""

import shutil

import pytest
from aiohttp import web
from playwright.async_api import async_playwright, expect

from tests.support.jobs import submit

MARKUP = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
async def page():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is missing; `make test` provides it"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=30_000)
        yield await browser.new_page()
        await browser.close()


async def link_to_the_page(worker):
    return (await worker.command("status")).stdout.split()[-1]


async def test_the_page_follows_the_worker_and_shows_log_text_as_text(make_worker, engine, page):
    engine.token_s = 0.0002
    worker = await make_worker(score=None, BENCHMARK_SECONDS=4, MAX_CONCURRENCY=4).start()
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    await page.goto(worker.status_url)
    await expect(page.locator("#state")).to_have_text("ready")
    await expect(page.locator("#throughput polyline")).to_have_count(1)
    await expect(page.locator("#ttft")).to_be_visible()
    await expect(page.locator("#jobs-card")).to_be_hidden()
    assert await worker.call() == 200
    await expect(page.locator("#outcomes tr", has_text="served")).to_have_text("served1")
    await expect(page.locator("#latency polyline")).to_have_count(3)
    await expect(page.locator("#load polyline")).to_have_count(1)
    worker.engine.healthy = False
    worker.log(f"RuntimeError: Engine {MARKUP}")
    await expect(page.locator("#error")).to_contain_text("workergate status")
    await page.goto(await link_to_the_page(worker))
    await expect(page.locator("#error")).to_contain_text(MARKUP)
    await page.reload()
    await expect(page.locator("#error")).to_contain_text(MARKUP)
    assert "key" not in page.url
    await expect(page).to_have_title("failed · workergate")
    assert await page.locator("img").count() == 0
    worker.kill()
    await expect(page.locator("#state")).to_have_text("the reporter does not answer")

    assert errors == []
    assert all(url.startswith(worker.status_url) for url in requested)


async def test_the_page_lists_jobs_and_has_no_token_chart_without_tokens(make_worker, engine, page):
    async def refusal(_):
        return web.Response(status=400, text=MARKUP)

    engine.handlers["refusal"] = refusal
    worker = make_worker(ENGINE_PROFILE="own.yaml")
    profile = "{health: {route: /health}, score: 100, routes: {/draw: {}}, max_concurrency: 1}"
    (worker.directory / "own.yaml").write_text(profile)
    await worker.start()
    for payload in ({"handler": "refusal"}, {"hold": "it"}, {}):
        await submit(worker, {"route": "/draw"}, **payload)

    await page.goto(await link_to_the_page(worker))

    rows = page.locator("#jobs tr")
    await expect(rows).to_contain_text(["running", "queued", MARKUP])
    await expect(rows.first).to_contain_text(" s old")
    await expect(page.locator("#ttft")).to_be_hidden()
    assert await page.locator("img").count() == 0
