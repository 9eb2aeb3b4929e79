"""The aiohttp example's page in headless Chromium, which is `chromium` on PATH, or $CHROMIUM."""

import asyncio
import os
import shutil

import pytest
from example_process import ExampleProcess
from playwright.async_api import async_playwright, expect

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "install Chromium, or set CHROMIUM to its executable"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=chromium,
            # Restrict the browser to the loopback address.
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        page = await browser.new_page(viewport={"width": 720, "height": 480})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert not errors


async def test_page_after_database_and_web_server_restarts_shows_each_message_once(
    page, postgres, tmp_path
):
    state, messages, text_box = (
        page.get_by_role(role) for role in ("status", "listitem", "textbox")
    )
    first_message = "<b>Tea</b> is ready"

    async with ExampleProcess("aiohttp_app.py", postgres.dsn, "--port", 0) as app:
        url = await app.wait_for_url()
        await page.goto(url)
        await expect(state).to_have_text("Database connected")
        await text_box.fill(first_message)
        await text_box.press("Enter")
        await expect(messages).to_have_text([first_message])
        await expect(text_box).to_be_empty()

        await asyncio.to_thread(postgres.stop)
        await expect(state).to_have_text("Database reconnecting")
        await text_box.fill("Sent again")
        await text_box.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("Not sent")
        await page.screenshot(path=tmp_path / "outage.png")
        await asyncio.to_thread(postgres.start)
        await page.get_by_role("button", name="Send").click()
        await expect(messages).to_have_text(["Sent again", first_message])
        await expect(state).to_have_text("Database connected")
        await expect(page.get_by_role("alert")).to_have_text("")
        assert await app.stop() == 0

    await expect(state).to_have_text("Web server unreachable")
    postgres.sql("SELECT resilient.publish('board', 'While the web server was down')")
    async with ExampleProcess(
        "aiohttp_app.py", postgres.dsn, "--port", url.rpartition(":")[2]
    ) as app:
        await expect(messages).to_have_text(
            ["While the web server was down", "Sent again", first_message]
        )
        await expect(state).to_have_text("Database connected")
        await page.screenshot(path=tmp_path / "recovered.png")
        assert await app.stop() == 0
