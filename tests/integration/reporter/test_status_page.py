"""The live page, in a real browser."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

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


async def test_the_page_follows_the_worker_and_shows_log_text_as_text(make_worker, engine, page):
    engine.token_s = 0.0002
    worker = await make_worker(score=None, BENCHMARK_SECONDS=4, MAX_CONCURRENCY=4).start()
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    await page.goto(worker.status_url)
    await expect(page.locator("#state")).to_have_text("ready")
    await expect(page.locator("#throughput polyline")).to_have_count(1)
    assert await worker.call() == 200
    await expect(page.locator("#outcomes tr", has_text="served")).to_have_text("served1")
    await expect(page.locator("#latency polyline")).to_have_count(3)
    await expect(page.locator("#load polyline")).to_have_count(1)
    worker.engine.healthy = False
    worker.log(f"RuntimeError: Engine {MARKUP}")
    await expect(page.locator("#error")).to_contain_text(MARKUP)
    await expect(page).to_have_title("failed · workergate")
    assert await page.locator("img").count() == 0
    worker.kill()
    await expect(page.locator("#state")).to_have_text("the reporter does not answer")

    assert errors == []
    assert all(url.startswith(worker.status_url) for url in requested)
