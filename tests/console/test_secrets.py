"""The secrets page."""

import pytest
from playwright.sync_api import Error, expect

from space import credential, policy
from tests.harness.console import MARKUP, answer, choose, press, row, sign_in
from tests.harness.guest import curl
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


def test_markup_in_a_denied_url_is_text(page, tenant):
    sign_in(page, tenant.http, "secrets")
    press(page, "New secret")
    answer(page, "Store", Name="token", Value="a-secret-value", Hosts="other.test")
    choose(page, "token", "Change the hosts")
    answer(page, "Save", Hosts="other.test:443,8443, allowed.test")
    expect(row(page, "token")).to_contain_text("other.test:443,8443 allowed.test")
    expect(row(page, "token")).to_be_visible()
    sandbox = tenant.client.create(network_policy=policy(credentials=[credential("token", "allowed.test")]))
    assert "*" * len("a-secret-value") in curl(sandbox, "https://allowed.test/echo")
    choose(page, "token", "Revoke")
    answer(page, "Revoke")

    url = "allowed.test/<img/src=x/onerror=alert(1)>"
    assert "has been revoked" in curl(sandbox, f"https://{url}?private")
    page.goto(page.url.replace("secrets", f"sandboxes/{sandbox.id}/egress"))
    expect(row(page, "Denied").locator("code")).to_have_text(f"GET {url}")
    assert page.locator("main img").count() == 0

    # Even a mistake in a page could not make markup of it, and the tests would hear of that.
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("(text) => (document.body.innerHTML = text)", MARKUP)
    eventually(lambda: page.title() and "violation" in str(page.problems), "the violation to be reported")
    page.problems.clear()
