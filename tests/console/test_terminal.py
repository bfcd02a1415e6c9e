"""A sandbox's terminal."""

import pytest
from playwright.sync_api import expect

from tests.harness.browser import watched_page
from tests.harness.console import answer, go, press, row, run, sign_in, state, visit
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


def test_a_shell_and_its_jobs_outlast_the_page_and_keep_no_fork_awake(page, tenant):
    sandbox = tenant.client.create(name="work")
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/terminal")
    press(page, "Open terminal")
    # It also asks where the cursor is. A second answer, on return, would spoil the next command.
    run(page, r"nohup sleep 999 & job=$!; printf '\e[6n'; read -sd R; echo began-$((6*7))", "began-42")

    press(page, "Fork")
    answer(page, "Fork")
    [child] = [tenant.client.connect(each.id) for each in tenant.client.list() if each.id != sandbox.id]
    child.set_timeout("1s")
    go(page, "Sandboxes")
    page.reload()
    go(page, "work")
    go(page, "Terminal")
    expect(page.locator(".xterm-rows")).to_contain_text("began-42")
    run(page, "kill -0 $job && echo alive-$((6*7))", "alive-42")
    assert len(sandbox.processes()) == 1

    press(page, "Close")
    expect(page.get_by_text("The shell is closed.")).to_be_visible()
    go(page, "Processes")
    press(row(page, "sleep 999"), "Kill")
    answer(page, "Kill")
    assert not sandbox.background_processes()

    visit(page, f"sandboxes/{child.id}/terminal")
    expect(state(page)).to_have_text("Suspended")
    child.set_timeout("1h")
    press(page, "Wake it")
    press(row(page, "in the parent"), "Attach")
    run(page, "kill -0 $job && echo copied-$((6*7))", "copied-42")


@pytest.mark.exhaustive
def test_a_shell_is_resumed_after_a_flood_or_a_lost_connection(browser, page, tenant):
    sandbox, sockets = tenant.client.create(), []

    def forward(socket):
        socket.connect_to_server()
        sockets.append(socket)

    page.route_web_socket("**/attach*", forward)
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/terminal")
    press(page, "Open terminal")
    run(page, "kept=$((6*7)); seq 100000; echo end-$kept", "end-42")
    sockets[-1].close()
    press(page, "Reconnect")
    run(page, "echo again-$kept", "again-42")
    expect(page.locator(".xterm-rows")).to_contain_text("end-42")
    assert "skipped" not in page.locator(".xterm-rows").inner_text()

    with watched_page(browser) as other:
        sign_in(other, tenant.http, f"sandboxes/{sandbox.id}/terminal")
        press(other, "Attach")
        run(other, "nohup sleep 999 & sleep 1; exit 7", "exit 7")
        expect(other.get_by_text("The shell exited with code 7.")).to_be_visible()
    eventually(sandbox.background_processes, "the job to be listed")
