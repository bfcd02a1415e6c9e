"""The file browser."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import choose, row, sign_in

pytestmark = pytest.mark.browser


def test_files_go_in_and_out_under_any_name(page, tenant):
    sandbox = tenant.client.create()
    sandbox.run(r"""printf odd >"$(printf 'a\377\342\200\256b')" """).check()
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/files")
    with page.expect_download() as download:
        choose(page, r"a\xff\u202eb", "Download")
    assert download.value.path().read_bytes() == b"odd"
    file = {"name": "a b&c.txt", "mimeType": "text/plain", "buffer": b"sent"}
    page.locator("input[type=file]").set_input_files(file)
    expect(row(page, "a b&c.txt")).to_be_visible()
    assert sandbox.run(["cat", "a b&c.txt"]).stdout == "sent"
