"""A sandbox's network policy in the console."""

import pytest
from playwright.sync_api import expect

from space import policy
from tests.harness.console import answer, press, problem, row, sign_in, submit
from tests.harness.guest import curl
from tests.harness.lab import OTHER

pytestmark = pytest.mark.browser


def status(sandbox, host):
    return curl(sandbox, "-o", "/dev/null", "-w", "%{http_code}", f"https://{host}/")[:3]


def test_allowing_a_host_that_a_deny_rule_covers_offers_to_remove_the_rule(page, tenant):
    sandbox = tenant.client.create(network_policy=policy(deny=["*.allowed.test", OTHER, "spare.test"]))
    before = sandbox.network_policy()
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/egress")
    press(page, "Allow a host")
    submit(page, "Allow", Host="https://api.allowed.test/x")
    expect(problem(page, "Host")).to_contain_text("not a URL")

    question = page.get_by_role("dialog", name="Remove the deny rule?")
    submit(page, "Allow", Host="api.allowed.test")
    expect(question).to_contain_text("api.allowed.test stays denied under the deny rule *.allowed.test")
    press(question, "Cancel")
    expect(question).to_have_count(0)
    assert sandbox.network_policy() == before
    submit(page, "Allow")
    press(question, "Remove and allow")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert status(sandbox, "api.allowed.test") == "200"

    # A rule for its address shows only once the gateway has resolved the name.
    press(page, "Allow a host")
    submit(page, "Allow", Host="other.test")
    expect(page.get_by_text("Allowed other.test, unless its address is in the deny list.")).to_be_visible()
    for host in ("api.allowed.test", "other.test"):
        press(page.get_by_role("alert").filter(has_text=host), "Dismiss")
    assert status(sandbox, "other.test") != "200"
    press(row(page, f"denied by the rule {OTHER}").first, "Allow this host")
    submit(page, "Allow")
    press(question, "Remove and allow")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert status(sandbox, "other.test") == "200"

    press(page, "Deny a host")
    answer(page, "Deny", Host="other.test")
    press(page, "Remove the deny rule spare.test")
    answer(page, "Remove")
    assert sandbox.network_policy()["egress"]["deny"] == [{"domain": "other.test"}]
