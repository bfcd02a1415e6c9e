"""The list of sandboxes, and the actions on one."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, press, row, sign_in, sql, state

pytestmark = pytest.mark.browser


def test_a_list_of_a_thousand_is_searched_and_stays_live(server, page, tenant):
    real = tenant.client.create(name="real")
    copies = """
        INSERT INTO sandboxes SELECT (jsonb_populate_record(sandboxes, jsonb_build_object(
            'id', 'sbx_00000000-0000-7000-8000-' || lpad(n::text, 12, '0'), 'name', 'copy-' || n,
            'state', 'stopped', 'node', null, 'review_at', null,
            'metadata', jsonb_build_object('tens', n / 10)
        ))).* FROM sandboxes, generate_series(1, 1200) AS n WHERE id = $1
    """
    sql(server, copies, real.id)
    try:
        sign_in(page, tenant.http)
        expect(page.get_by_text(re.compile("1.50 of 1,201"))).to_be_visible()
        reads = []
        page.on("request", lambda request: reads.append(request.url))
        real.pause()
        expect(row(page, "real")).to_contain_text("Paused")
        assert [url for url in reads if url.endswith(real.id)]

        press(page, "Next")
        expect(page.locator("tbody tr").first).to_contain_text("copy-1151")
        page.keyboard.press("/")
        page.keyboard.type("tens=0 COPY-7")
        expect(page.locator("tbody a")).to_have_text(["copy-7"])
        page.get_by_role("searchbox").blur()
        page.keyboard.press("j")
        page.keyboard.press("Enter")
        expect(state(page)).to_have_text("Stopped")
    finally:
        sql(server, "DELETE FROM sandboxes WHERE name LIKE 'copy-%'")


def test_an_operations_warning_is_shown(page, tenant):
    tenant.client.volumes.create("data", size_mib=64)
    sandbox = tenant.client.create(volumes={"/data": "data"})
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}")
    press(page, "Fork")
    answer(page, "Fork")
    expect(page.get_by_role("alert")).to_contain_text("only a copy of volume data")
