"""Signing in and out, and what a role is offered."""

import pytest
from playwright.sync_api import expect

from tests.harness.browser import watched_page
from tests.harness.console import answer, expect_off, go, press, row, sign_in

pytestmark = pytest.mark.browser

# A notice goes after a few seconds, which a stalled test would miss.
KEEP_NOTICES = """(() => {
    const remove = Element.prototype.remove;
    Element.prototype.remove = function () { this.matches(".toast") || remove.call(this); };
})()"""


def test_a_link_signs_in_once(server, browser, page):
    page.goto(server.url)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    page.goto(link := server.cli("console").stdout.strip())
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    assert "code" not in page.url
    assert page.context.cookies() == []
    with watched_page(browser) as other:
        other.goto(link)
        expect(other.get_by_role("alert")).to_contain_text("link has been used")

    page.reload()
    token = page.evaluate("localStorage['space.token']")
    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    with server.http_with(token) as http:
        assert http.get("/v1/whoami").status_code == 401


def test_a_used_link_leads_a_signed_in_user_on(page, tenant):
    link = tenant.http.post("/v1/sign-in-links").json()["url"]
    page.goto(link)
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    page.goto("about:blank")
    page.add_init_script(KEEP_NOTICES)
    page.goto(link)
    expect(page.get_by_text(f"You are still signed in as {tenant.name}")).to_be_visible()
    expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
    assert "code" not in page.url


def test_anothers_link_replaces_a_sign_in_only_by_consent(server, page, tenant):
    sign_in(page, server.http)
    for verb, is_switched in (("Cancel", False), ("Switch", True)):
        held = page.evaluate("localStorage['space.token']")
        page.goto(tenant.http.post("/v1/sign-in-links").json()["url"])
        expect(page.get_by_role("dialog")).to_contain_text(tenant.name)
        answer(page, verb)
        expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
        assert (tenant.name in page.inner_text("body")) == is_switched
        with server.http_with(held) as http:
            assert http.get("/v1/whoami").is_success != is_switched


def test_a_reader_is_offered_only_reading_until_the_key_is_revoked(server, page, tenant):
    tenant.client.create(name="watched")
    with server.http_with((key := tenant.key("read-only"))["key"]) as http:
        sign_in(page, http)
    expect(row(page, "watched")).to_be_visible()
    expect_off(page.get_by_role("button", name="New sandbox"), "needs the role member")
    assert page.get_by_role("link", name="Pools and nodes").count() == 0
    press(page, "Actions for watched")
    expect_off(page.get_by_role("menuitem", name="Delete"), "needs the role member")
    expect(page.get_by_role("menu")).to_contain_text("Your key's is read-only")
    page.keyboard.press("Escape")
    page.evaluate(KEEP_NOTICES)
    page.get_by_role("button", name="New sandbox").press("Enter")
    expect(page.locator(".toast")).to_contain_text("This needs the role member")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_label("Select watched").check()
    expect_off(page.get_by_role("button", name="Delete"), "needs the role member")
    go(page, "watched")
    expect(page.get_by_role("heading", level=1)).to_have_text("watched")
    expect_off(page.get_by_role("button", name="Suspend"), "needs the role member")
    go(page, "Terminal")
    expect(page.get_by_text("For members and admins")).to_be_visible()
    tenant.http.delete(f"/v1/api-keys/{key['id']}").raise_for_status()
    expect(page.get_by_role("alert")).to_contain_text("its key was revoked")
