"""Debian's Chromium, driven by Playwright."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from space.host import packages
from space.host.terminal import Terminal
from space.linux import commands
from tests.harness.waiting import WAIT_TIMEOUT_S

_TIMEOUT_MS = WAIT_TIMEOUT_S * 1000
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => console.error("violation of", event.violatedDirective))
"""


def install_chromium():
    if not commands.find("chromium"):
        if not commands.find("apt-get"):
            pytest.skip("needs chromium, or apt to install it")
        packages.install(["chromium", "fonts-dejavu-core"], Terminal(assume_yes=True))


@contextmanager
def chromium():
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        # Without a GPU, Chromium would emulate one, which costs more than drawing in software.
        yield playwright.chromium.launch(executable_path=commands.find("chromium"), args=["--disable-gpu"])


@contextmanager
def watched_page(browser, **options):
    """It fails on any error of a script's, any violation of the page's policy, and any alert."""

    def on_message(message):
        # The browser reports every 4xx and every cut connection too, and the pages expect some.
        if message.type == "error" and not message.text.startswith(
            ("Failed to load", "WebSocket connection")
        ):
            page.problems.append(message.text)

    viewport = {"width": 1280, "height": 800}
    with browser.new_context(viewport=viewport, reduced_motion="reduce", **options) as context:
        context.set_default_timeout(_TIMEOUT_MS)
        context.add_init_script(_REPORT_VIOLATIONS)
        page = context.new_page()
        page.problems = []
        page.on("console", on_message)
        page.on("pageerror", lambda error: page.problems.append(error.stack or error.message))
        page.on("dialog", lambda dialog: (page.problems.append(f"alert: {dialog.message}"), dialog.dismiss()))
        yield page
        assert page.problems == [], page.problems
