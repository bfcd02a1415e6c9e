"""One sandbox's page."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import MARKUP, answer, choose, go, press, row, run, sign_in, state

pytestmark = pytest.mark.browser


def test_a_sandbox_from_its_creation_to_its_deletion(page, tenant):
    sign_in(page, tenant.http)
    page.keyboard.press("n")
    answer(page, "Create", Name=MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(state(page)).to_have_text("Running")
    expect(page.get_by_role("img", name="Memory over time")).to_be_visible()
    [sandbox] = [tenant.client.connect(info.id) for info in tenant.client.list()]

    go(page, "Terminal")
    press(page, "Open terminal")
    run(
        page,
        rf"kept=$((6*7)); printf '\e[38;2;1;2;3m%s\e[0m\n' is-$kept; echo '{MARKUP}' >'{MARKUP}'",
        "is-42",
    )
    expect(page.locator(".xterm-rows").get_by_text("is-42")).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.locator(".xterm-rows")).to_have_css("font-size", "13px")
    run(page, r"printf '\e[2147483647L x\e[2147483647b'; echo lives-$kept", "lives-42")
    run(page, "curl -s https://allowed.test/; echo ended-$?", "ended-6")

    go(page, "Egress")
    expect(row(page, "allowed.test").first).to_contain_text("Denied")
    press(row(page, "allowed.test").first, "Allow this host")
    answer(page, "Allow")
    go(page, "Terminal")
    run(page, "curl -so /dev/null -w 'got-%{http_code}\\n' https://allowed.test/", "got-200")

    press(page, "Suspend")
    expect(state(page)).to_have_text("Suspended")
    expect(page.get_by_role("status").filter(has_text="Waiting")).to_be_visible()
    press(page, "Wake")
    expect(state(page)).to_have_text("Running")
    run(page, "echo still-$kept", "still-42")

    go(page, "Files")
    press(page, MARKUP)
    expect(page.get_by_role("dialog").locator("pre")).to_have_text(MARKUP)
    assert page.locator("main img, dialog img").count() == 0
    answer(page, "Close")
    go(page, "Processes")
    expect(row(page, "bash")).to_be_visible()
    go(page, "Operations")
    expect(page.locator("tbody b")).to_have_text(["Wake", "Suspend", "Update", "Create"])

    go(page, "Sandboxes")
    assert len(sandbox.processes()) == 1
    choose(page, MARKUP, "Delete")
    answer(page, "Delete")
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()


def test_looking_at_a_sandbox_neither_keeps_it_awake_nor_wakes_it(page, tenant):
    sign_in(page, tenant.http)
    sandbox = tenant.client.create(name="dozy", idle_timeout="5s")
    go(page, "dozy")
    go(page, "Processes")
    expect(state(page)).to_have_text("Suspended")
    for tab in ("Overview", "Terminal", "Files"):
        go(page, tab)
        expect(page.get_by_role("heading", name="The sandbox is suspended")).to_be_visible()
    go(page, "Timeline")
    expect(page.locator(".entry").first).to_contain_text("Suspended It was idle")
    go(page, "Operations")
    expect(page.locator("tbody b")).to_have_text(["Suspend", "Create"])
    assert sandbox.info().state == "suspended"


def test_the_tree_shows_forks_and_checkpoints(page, tenant):
    sandbox = tenant.client.create(name="draft")
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/tree")
    press(page, "Rename")
    answer(page, "Rename", Name="first")
    expect(page.get_by_role("heading", level=1)).to_have_text("first")
    press(page, "Checkpoint")
    answer(page, "Checkpoint", Name="kept")
    press(page, "Fork")
    answer(page, "Fork")
    choose(page, "kept", "New sandbox from it")
    expect(page.get_by_role("heading", level=1)).not_to_have_text("first")
    go(page, "Forks and checkpoints")
    nodes = page.locator(".tree li")
    expect(nodes).to_contain_text(["first", "kept", "This one", "sbx-"])
    assert [node.get_attribute("aria-level") for node in nodes.all()] == ["1", "2", "3", "2"]
    go(page, "Activity")
    expect(page.get_by_role("img", name="Create latency").locator(".dot")).to_have_count(3)


def test_a_missing_terminal_and_a_lost_server_are_explained(page, tenant):
    sandbox = tenant.client.create()
    page.route("**/xterm/*", lambda route: route.fulfill(status=404))
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/terminal")
    press(page, "Open terminal")
    expect(page.get_by_text("The terminal is not installed")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)
