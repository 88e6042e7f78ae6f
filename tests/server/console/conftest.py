import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)

PROGRAMS = {"chromium": ("chromium", "chromium-browser"), "firefox": ("firefox-esr", "firefox")}
OPTIONS = {"chromium": {"args": ["--disable-gpu", "--disable-quic"]}, "firefox": {"channel": "moz-firefox"}}


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(request):
    """Closed with its module, as Playwright's event loop would disturb other tests."""
    name = request.param
    if not (program := next(filter(None, map(shutil.which, PROGRAMS[name])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: run tools/browser.sh")
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, **OPTIONS[name])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """No script may fail, break the security policy, or ask anything of another host."""
    context, errors = browser.new_context(), []
    page = context.new_page()
    page.on("pageerror", lambda fault: errors.append(fault))
    page.on(
        "console", lambda line: "Content Security Policy" in line.text.replace("-", " ") and errors.append(line.text)
    )
    page.on("request", lambda request: "http://127.0.0.1:" in request.url[:22] or errors.append(request.url))
    yield page
    context.close()
    assert not errors
