"""Chromium fixtures."""

import shutil

import pytest

from tests.support.environment import skip_unless_required
from tests.support.waiting import TIMEOUT_SECONDS

CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        skip_unless_required("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def page(browser):
    """A phone-sized page. Any script error or non-loopback request fails the test."""
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:
        new_page, script_errors, urls = context.new_page(), [], []
        new_page.on("pageerror", lambda error: script_errors.append(error))
        new_page.on("request", lambda request: urls.append(request.url))
        yield new_page
    assert not script_errors
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)
