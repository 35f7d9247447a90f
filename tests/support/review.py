"""A real `facecli review` process, and keyboard actions on its page."""

import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect

from tests.support.environment import BIN, build_environment
from tests.support.waiting import TIMEOUT_SECONDS, wait_until


@contextmanager
def start_review(project_directory, *paths):
    """Yield the page's URL. Stop the server with SIGTERM, and assert a clean exit."""
    log_path = Path(project_directory).resolve().with_name("review.log")
    command = [BIN / "facecli", "review", *paths, "--port=0"]
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            command, cwd=project_directory, env=build_environment(), stderr=log
        ) as process,
    ):

        def find_url():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"http://127\.0\.0\.1:\d+", log_path.read_text())

        try:
            yield wait_until(find_url)[0]
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(TIMEOUT_SECONDS)
    assert process.returncode == 0, log_path.read_text()
    assert "Traceback" not in log_path.read_text(), log_path.read_text()


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def open_page(page, url):
    page.goto(url)
    wait_until_idle(page)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_idle(page)


def enter_label(page, text):
    press_keys(page, "n")
    page.keyboard.insert_text(text)
    press_keys(page, "Enter")


def wait_until_saved(page, timeout_seconds=TIMEOUT_SECONDS):
    state = page.locator("#save-state")
    expect(state).to_have_text(re.compile("Saved|Failed"), timeout=1000 * timeout_seconds)
    wait_until_idle(page)
    assert not page.locator("#error").text_content(), page.locator("#log").text_content()


def get_item_names(page):
    return page.locator(".tile .detail").all_text_contents()


def get_view_count(page, title):
    text = page.locator("#views button", has_text=title).locator(".count").text_content()
    return int(text.replace(",", ""))
