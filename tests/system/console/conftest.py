import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.lab.needs import need_programs
from tests.lab.process import clean_environment
from tests.lab.waiting import PATIENCE

# Two names lead to loopback, as a rebinding name would. No other resolves, so the browser cannot leave the machine.
NAMES = "MAP rebound.example 127.0.0.1, MAP console.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    need_programs("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-proxy-server", f"--host-resolver-rules={NAMES}"],
            env=clean_environment(),
        )


@pytest.fixture
def page(browser):
    """A tab in which an uncaught error fails the test."""
    errors = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


@pytest.fixture
def visit(page):
    def visit(proxy, token=None, host="127.0.0.1"):
        page.goto("about:blank")
        page.goto(f"http://{host}:{proxy.admin_port}/#token={token or proxy.token}")
        page.locator("main").wait_for()
        return page

    return visit
