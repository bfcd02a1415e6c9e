"""What every dialog does while it works, and when it fails."""

import re

import pytest
from playwright.sync_api import expect

from space.model import limits
from tests.harness.console import answer, go, press, problem, sign_in, submit
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


def submit_and_hold(page, **fields):
    """Returns the request of a create, which has not reached the server yet."""
    held = []
    page.route(
        "**/v1/sandboxes",
        lambda route: held.append(route) if route.request.method == "POST" else route.fallback(),
    )
    press(page, "New sandbox")
    submit(page, "Create", **fields)
    eventually(lambda: page.title() and held, "the request")
    return held[0]


def test_a_dialog_at_work_stays_to_show_its_failure(page, tenant):
    page.set_viewport_size({"width": 375, "height": 400})  # Lower than the form.
    sign_in(page, tenant.http)
    request = submit_and_hold(page, Name="kept")
    dialog = page.get_by_role("dialog")
    for _ in range(3):
        page.keyboard.press("Escape")
    dialog.get_by_role("button", name="Cancel").press("Enter")
    expect(dialog.get_by_role("status")).to_contain_text("can no longer be cancelled")

    dialog.get_by_role("heading").scroll_into_view_if_needed()
    request.abort()
    expect(dialog.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(dialog.get_by_role("alert")).to_be_in_viewport()
    expect(dialog.get_by_label("Name")).to_have_value("kept")
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)


@pytest.mark.exhaustive
def test_work_in_the_background_reports_its_failure_on_any_page(page, tenant):
    tenant.limit(memory_mib=200)
    sign_in(page, tenant.http)
    request = submit_and_hold(page, Memory="256")
    answer(page, "Continue in the background")
    go(page, "Secrets")
    request.continue_()
    expect(page.get_by_role("alert")).to_have_text(
        "New sandbox failed. The organization's quota is 200 MiB of memory, and this would make 256."
    )


@pytest.mark.exhaustive
def test_work_that_ends_in_the_background_leaves_the_next_form_open(page, tenant):
    sign_in(page, tenant.http)
    request = submit_and_hold(page)
    answer(page, "Continue in the background")
    go(page, "Secrets")
    press(page, "New secret")
    (name := page.get_by_role("dialog").get_by_label("Name", exact=True)).fill("half typed")
    request.continue_()
    expect(page.get_by_text("The new sandbox is under Sandboxes.")).to_be_visible()
    expect(name).to_have_value("half typed")


def test_an_error_is_in_plain_words_beside_its_field(page, tenant):
    sign_in(page, tenant.http)
    press(page, "New sandbox")
    dialog = page.get_by_role("dialog")
    for label, value, words in (
        ("Memory", "1", "Must be at least 128."),
        ("vCPUs", "100000", f"Must be at most {limits.MAX_VCPU}."),
        ("Suspend when idle for", "soon", "Must be a number followed by s, m, h or d, such as 30s or 1.5m."),
        ("Name", "x" * 5000, f"Must be at most {limits.MAX_NAME_BYTES} bytes."),
        ("Allowed hosts", "fine.test not_a/host", re.compile("^Entry 2: ")),
    ):
        submit(page, "Create", **{label: value})
        expect(problem(page, label)).to_have_text(words)
        expect(dialog.get_by_role("alert")).to_have_count(1)
        expect(dialog.get_by_label(label)).to_be_focused()
        dialog.get_by_label(label).fill("")
        expect(dialog.get_by_role("alert")).to_have_count(0)

    page.evaluate("location.hash = '#/secrets'")
    expect(dialog).to_have_count(0)  # A form goes with its page.
