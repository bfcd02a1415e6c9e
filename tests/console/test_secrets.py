"""The secrets page."""

import pytest
from playwright.sync_api import Error, expect

from space import credential, policy
from tests.harness.console import (
    MARKUP,
    PHONE,
    answer,
    choose,
    expect_off,
    press,
    problem,
    row,
    sign_in,
    submit,
)
from tests.harness.guest import curl
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
def lab(console_lab):
    made, _ = console_lab
    made.reset()
    return made


@pytest.fixture
def sandbox(tenant):
    return tenant.client.create(network_policy=policy(credentials=[credential("token", "allowed.test")]))


@pytest.fixture
def use(lab, sandbox):
    """Makes requests from the sandbox. Returns their statuses, and the values that reached the origin."""

    def use(times=1):
        before, url = len(lab.seen("http")), f"https://allowed.test/[1-{times}]"
        statuses = curl(sandbox, "-w", "%{http_code} ", "-o", "/dev/null", url).split()
        seen = [
            each["headers"]["authorization"].removeprefix("Bearer ") for each in lab.seen("http")[before:]
        ]
        return list(map(int, statuses)), seen

    return use


def decline(page, title):
    """Also closes the form below the question."""
    press(page.get_by_role("dialog", name=title), "Cancel")
    expect(page.get_by_role("dialog")).to_have_count(1)
    expect(page.get_by_role("dialog")).not_to_have_attribute("aria-busy", "true")
    answer(page, "Cancel")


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


def test_the_limit_that_a_form_shows_is_the_one_in_force(page, tenant, use):
    sign_in(page, tenant.http, "secrets")
    press(page, "New secret")
    answer(page, "Store", Name="token", Value="first value", Hosts="allowed.test", Uses_a_minute="1")
    assert use(2) == ([200, 429], ["first value"])

    choose(page, "token", "Replace the value")
    expect(page.get_by_label("Uses a minute")).to_have_value("1")
    answer(page, "Store", Value="second value", Uses_a_minute="")
    expect(row(page, "token")).to_contain_text("No limit")
    assert use(3) == ([200] * 3, ["second value"] * 3)

    choose(page, "token", "Change the limit")
    answer(page, "Save", Uses_a_minute="2")
    expect(row(page, "token")).to_contain_text("2 a minute")
    assert use(3) == ([200, 200, 429], ["second value"] * 2)
    choose(page, "token", "Change the limit")
    answer(page, "Save", Uses_a_minute="")
    assert use(3) == ([200] * 3, ["second value"] * 3)


def test_a_revoked_secret_is_live_again_only_after_a_warning(page, tenant, sandbox, use):
    tenant.client.set_secret("token", "first value", hosts="allowed.test")
    sign_in(page, tenant.http, "secrets")
    stream = sandbox.stream(["curl", "-sSN", "https://allowed.test/events"])
    assert next(iter(stream)).data.startswith(b"d")
    choose(page, "token", "Revoke")
    answer(page, "Revoke")
    assert stream.wait().exit_code != 0
    assert use() == ([403], [])

    press(page, "New secret")
    submit(page, "Store", Name="token", Value="second value", Hosts="allowed.test")
    expect(page.get_by_role("dialog", name="token has been revoked")).to_contain_text("live again")
    assert use() == ([403], [])
    answer(page, "Make it live again")
    assert use() == ([200], ["second value"])

    choose(page, "token", "Replace the value")
    tenant.client.delete_secret("token")
    submit(page, "Store", Value="third value")
    decline(page, "token has been revoked")
    assert use() == ([403], [])


@pytest.mark.exhaustive
def test_a_new_secret_asks_before_it_replaces_one(page, tenant, use):
    sign_in(page, tenant.http, "secrets")
    press(page, "New secret")
    tenant.client.set_secret("token", "first value", hosts="allowed.test", rate_limit_per_minute=1)
    submit(page, "Store", Name="token", Value="short", Hosts="allowed.test")
    expect(problem(page, "Value")).to_contain_text("Must be 8 to")
    submit(page, "Store", Value="second value")
    decline(page, "Replace token?")
    assert use() == ([200], ["first value"])

    press(page, "New secret")
    submit(page, "Store", Name="token", Value="second value", Hosts="allowed.test")
    expect(page.get_by_role("dialog", name="Replace token?")).to_be_visible()
    answer(page, "Replace")
    assert use(2) == ([200] * 2, ["second value"] * 2)


@pytest.mark.exhaustive
def test_a_member_is_told_what_it_cannot_change_and_what_a_revocation_uncovers(server, page, tenant):
    for name, scope in (("shared", "organization"), ("own-1", "project"), ("own-2", "project")):
        tenant.client.set_secret(
            name, "first value", hosts="allowed.test", scope=scope, rate_limit_per_minute=1
        )
    tenant.client.set_secret("shared", "second value", hosts="other.test")
    with server.http_with(tenant.key("member")["key"]) as http:
        sign_in(page, http, "secrets")
    press(row(page, "Organization"), "Actions for shared")
    expect_off(page.get_by_role("menuitem", name="Revoke"), "role admin")
    page.keyboard.press("Escape")
    press(row(page, "other.test"), "Actions for shared")
    page.get_by_role("menuitem", name="Revoke").click()
    expect(page.get_by_role("dialog")).to_contain_text("the organization's secret of this name instead")
    answer(page, "Cancel")
    choose(page, "own-1", "Change the limit")
    submit(page, "Save", Uses_a_minute="")
    expect(problem(page, "Uses a minute")).to_contain_text("needs the role admin")
    answer(page, "Cancel")

    page.get_by_role("searchbox").fill("own-")
    page.get_by_label("Select this page").check()
    press(page.get_by_role("group", name="Selected"), "Revoke")
    answer(page, "Revoke")
    assert [secret.name for secret in tenant.client.secrets()] == ["shared", "shared"]


@pytest.mark.exhaustive
def test_a_reader_on_a_phone_sees_a_secrets_limit_and_headers(server, page, tenant):
    tenant.client.set_secret(
        "token", "first value", hosts="allowed.test", headers=["x-extra"], rate_limit_per_minute=7
    )
    page.set_viewport_size(PHONE)
    with server.http_with(tenant.key("read-only")["key"]) as http:
        sign_in(page, http, "secrets")
    press(page, "token")
    for text in ("7 a minute", "x-extra"):
        expect(page.get_by_role("dialog")).to_contain_text(text)
