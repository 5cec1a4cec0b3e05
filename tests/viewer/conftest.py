"""The viewer over HTTP, and in Chromium under a prefix so that only relative URLs work."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from playwright.async_api import Browser, Page, async_playwright, expect

from proxy.config import Config
from proxy.viewer.app import ProxyInfo, add_routes
from proxy.viewer.reader import Reader

expect.set_options(timeout=20_000)

#: The page asks for news every 0.7 to 5 s, and tests would spend their time waiting for that.
QUICKER_POLLS = """{
    const wait = setTimeout;
    window.setTimeout = (then, ms, ...rest) => wait(then, ms >= 700 ? ms / 3 : ms, ...rest);
}"""


def in_a_thread(state_dir, config=Config):
    """It stands in for the child process, which is slow to start and can't be patched."""
    reader = Reader(state_dir)
    return lambda question, params: asyncio.to_thread(
        reader.answer, question, params, config().prices
    )


@pytest.fixture
async def client(tmp_path: Path) -> AsyncIterator[TestClient]:
    app = web.Application()
    add_routes(app, tmp_path, in_a_thread(tmp_path), ProxyInfo())
    async with TestClient(TestServer(app)) as client:
        yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser() -> AsyncIterator[Browser]:
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    offline = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser
        await browser.close()


@pytest.fixture
def settings() -> dict:
    """Those of the proxy beside the page. A test may change them while it is open."""
    return {}


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser: Browser, tmp_path: Path, settings: dict) -> AsyncIterator[Page]:
    def config():
        return Config(**settings)

    app, inner = web.Application(), web.Application()
    add_routes(
        inner, tmp_path, in_a_thread(tmp_path, config), ProxyInfo("http://0.0.0.0:9123", config)
    )
    app.add_subapp("/admin/", inner)
    problems: list[str] = []
    async with TestServer(app) as server:
        page = await browser.new_page(base_url=str(server.make_url("/admin/")))
        await page.add_init_script(QUICKER_POLLS)
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda said: problems.append(said.text))
        yield page
        await page.close()
    expected = ("net::ERR_FAILED", "status of 400")  # A test cuts the line, or asks in vain.
    assert not [text for text in problems if not any(each in text for each in expected)]
