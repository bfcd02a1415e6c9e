"""Templates, builds and pools."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import MARKUP, answer, go, press, row, sign_in, state

pytestmark = pytest.mark.browser


def test_a_build_shows_its_log_and_a_pool_fills(server, page):
    sign_in(page, server.http, "templates")
    press(page, "New build")
    answer(page, "Build", Name="app", Dockerfile=f"FROM base\nRUN echo '{MARKUP}' $((6*7)); exit 3")
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 42")
    expect(state(page)).to_have_text("Failed")

    go(page, "Pools and nodes")
    expect(row(page, "local")).to_contain_text("Ready")
    press(page, "New pool")
    answer(page, "Create", Sandboxes_to_keep_ready="1")
    expect(row(page, "1 of 1")).to_be_visible()
