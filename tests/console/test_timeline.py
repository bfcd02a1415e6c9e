"""A sandbox's timeline."""

import re

import pytest
from playwright.sync_api import expect

from space import policy
from tests.harness.console import MARKUP, PHONE, answer, expect_off, go, press, sign_in, sql, state, visit
from tests.harness.guest import curl
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


def entries(page, text=None):
    return page.locator(".entry").filter(has_text=text)


def show(page, name):
    page.get_by_role("group", name="Show").get_by_role("button", name=name).click()


def test_it_tells_what_a_sandbox_did_from_its_creation_to_after_its_deletion(server, page, tenant):
    sandbox = tenant.client.create(network_policy=policy(["allowed.test"]))
    sandbox.run(rf"printf '\e[31m%s\e[0m %s\n' '{MARKUP}' $((6*7)); echo bad-$((6*7)) >&2; exit 3")
    sandbox.run("nohup sleep 999 >/dev/null 2>&1 &")
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/timeline")
    expect(entries(page)).to_contain_text(["Still runningsleep 999", "Exit 3", "Created"])
    output = entries(page, "Exit 3").locator("pre")
    expect(output.locator(".stdout")).to_have_text(f"{MARKUP} 42\n")
    expect(output.locator(".stderr")).to_have_text("bad-42\n")
    assert page.locator("main img").count() == 0

    curl(sandbox, "https://allowed.test/", "https://other.test/")
    job = sandbox.spawn("seq 1 2000; until [ -e /tmp/go ]; do sleep 0.1; done; echo last-$((6*7)); sleep 999")
    running = entries(page, "until")
    expect(running.locator("pre")).to_contain_text("2000")
    running.get_by_role("button", name="Show more").click()
    expect(running.locator("pre")).to_contain_text(re.compile(r"^1\n2\n3\n"))
    sandbox.files.write("/tmp/go", "")
    expect(running.locator("pre")).to_contain_text("last-42")

    show(page, "Problems")
    expect(entries(page, "Created")).to_have_count(0)
    expect(entries(page, "Denied").first).to_contain_text("other.test")
    page.get_by_role("searchbox").fill("exit=3")
    page.reload()
    expect(entries(page)).to_have_text([re.compile("Exit 3")])
    page.get_by_role("searchbox").fill("")
    show(page, "Running")
    press(running, "Kill")
    answer(page, "Kill")
    assert job.wait().exit_code == 137
    expect(entries(page)).to_have_text([re.compile("Still running")])
    page.set_viewport_size(PHONE)
    show(page, "All")
    expect(entries(page, "Allowed").first).to_contain_text("allowed.test")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    sandbox.stop()
    page.reload()
    expect(entries(page).first).to_contain_text("Stopped")
    entries(page, "Exit 3").scroll_into_view_if_needed()
    expect(output).to_contain_text("bad-42")
    expect(entries(page, "Still running")).to_have_count(0)

    with server.http_with(tenant.key("read-only")["key"]) as http, page.context.browser.new_page() as other:
        sign_in(other, http, f"sandboxes/{sandbox.id}/timeline")
        expect(other.get_by_text("Commands and their output are left out")).to_be_visible()
        expect_off(other.get_by_role("button", name="Allow this host").first, "role member")

    sandbox.delete()
    expect(state(page)).to_have_text("Deleted")
    visit(page, f"sandboxes/{sandbox.id}")
    page.reload()
    expect(entries(page)).to_contain_text(["Deleted", "Stopped", "other.test", "Created"])
    expect(page.get_by_text("Its commands and their output were deleted with it.")).to_be_visible()
    visit(page, f"sandboxes/{sandbox.id[:-12]}{'0' * 12}")
    expect(page.get_by_text("There is no such sandbox")).to_be_visible()


@pytest.mark.exhaustive
def test_it_neither_keeps_a_sandbox_awake_nor_wakes_it(server, page, tenant):
    sandbox = tenant.client.create()
    sandbox.run("echo said-$((6*7)); nohup sleep 999 &")
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/timeline")
    expect(entries(page, "Still running")).to_contain_text("said-42")
    sandbox.set_timeout("3s")
    expect(entries(page).first).to_contain_text("Suspended It was idle")
    page.reload()
    expect(entries(page, "echo")).to_contain_text("said-42")

    sql(server, "UPDATE sandboxes SET memory_pressure = 'suspended_idle' WHERE id = $1", sandbox.id)
    expect(page.get_by_text("suspended to free memory")).to_be_visible()
    go(page, "Operations")
    expect(page.locator("tbody b")).to_have_text(["Suspend", "Create"])
    assert sandbox.info().state == "suspended"


@pytest.mark.exhaustive
def test_a_flood_is_cut_and_hides_no_denial(server, page, tenant):
    sandbox = tenant.client.create(network_policy=policy(["allowed.test"]))
    curl(sandbox, "https://other.test/", "https://allowed.test/")
    sandbox.run("yes | head -c 3000000; echo end-$((6*7))")
    eventually(lambda: sandbox.egress_events(decision="allow"), "the log")
    flood = """
        INSERT INTO egress_events (organization_id, project_id, sandbox_id, at, count, is_allowed, event)
        SELECT organization_id, project_id, sandbox_id, now(), 1, true,
            event || jsonb_build_object('name', 'h' || n || '.test')
        FROM (SELECT * FROM egress_events WHERE sandbox_id = $1 AND is_allowed LIMIT 1) AS one,
            generate_series(1, 3000) AS n
    """
    sql(server, flood, sandbox.id)
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/timeline")
    expect(page.get_by_text("Not shown: allowed egress before")).to_be_visible()
    expect(entries(page)).to_have_count(100)
    press(page, "Show older")
    expect(entries(page)).to_have_count(200)
    show(page, "Problems")
    expect(entries(page, "Denied").first).to_contain_text("other.test")
    show(page, "Commands")
    entries(page, "yes").get_by_role("button", name="Show more").click()
    expect(entries(page, "yes").locator("footer")).to_contain_text("Showing 256 KiB of 2.9 MiB")
    assert entries(page, "yes").locator("pre").text_content().endswith("y\nend-42\n")
