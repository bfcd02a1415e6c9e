"""The list of sandboxes, and the actions on one."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, choose, go, press, problem, row, sign_in, sql, state, submit
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser

CHANGING_BUTTON = """async () => {
    const [{ live }, { button }] = await Promise.all([import("./ui/live.js"), import("./ui/controls.js")]);
    // No delay ever ends, so that a stall cannot make the press a long one.
    const setTimeout = window.setTimeout;
    window.setTimeout = (run, ms) => ms || setTimeout(run);
    let version = 0;
    const render = (shown) => button(`Version ${shown}`, () => (window.isClicked = true));
    window.view = live({ signal: new AbortController().signal, load: () => ++version, render });
    document.querySelector("main").prepend(view);
}"""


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
        with page.expect_response(re.compile("/v1/lifecycle-events")):
            sign_in(page, tenant.http)
        expect(page.get_by_text(re.compile("1.50 of 1,201"))).to_be_visible()
        reads = []
        page.on("request", lambda request: reads.append(request.url))
        real.pause()
        expect(row(page, "real")).to_contain_text("Paused")
        eventually(lambda: page.title() and any(url.endswith(real.id) for url in reads), "a read of its row")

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


@pytest.fixture
def stopped(server, tenant):
    """Makes sandboxes that never ran, from a name and metadata each."""
    model = tenant.client.create()

    def make(**metadata_by_name):
        copies = """
            INSERT INTO sandboxes SELECT (jsonb_populate_record(sandboxes, jsonb_build_object(
                'id', 'sbx_00000000-0000-7000-8000-' || lpad(n::text, 12, '0'), 'name', wanted.key,
                'state', 'stopped', 'node', null, 'review_at', null, 'metadata', wanted.value
            ))).* FROM sandboxes, json_each($2::text::json) WITH ORDINALITY AS wanted (key, value, n)
            WHERE id = $1
        """
        sql(server, copies, model.id, json.dumps(metadata_by_name))
        return model

    yield make
    sql(server, "DELETE FROM sandboxes WHERE id LIKE 'sbx_00000000-%'")


def test_a_search_is_exact_for_metadata_and_lives_in_the_address(page, tenant, stopped):
    stopped(one={"team": "a"}, two={"team": "ab"}, three={"myteam": "a"}, four={"note": "team=a"})
    sign_in(page, tenant.http)
    names, box = page.locator("tbody a"), page.get_by_role("searchbox")
    ended = page.get_by_role("button", name=re.compile("^Ended"))
    box.press_sequentially("team=a")
    expect(names).to_have_text(["one"])
    ended.click()
    expect(page).to_have_url(re.compile(r"#/\?q=team=a&state=ended$"))

    go(page, "one")
    expect(state(page)).to_have_text("Stopped")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(names).to_have_text(["one"])
        expect(box).to_have_value("team=a")
        expect(ended).to_have_attribute("aria-pressed", "true")
    page.go_back()
    expect(ended).to_have_attribute("aria-pressed", "false")
    page.go_back()
    expect(box).to_have_value("")
    expect(names).to_have_count(5)


def test_a_selection_is_acted_on_and_each_failure_is_named(page, tenant):
    first, second, spared = (tenant.client.create(name=name) for name in ("job-1", "job-2", "spared"))
    sign_in(page, tenant.http)
    bar, dialog = page.get_by_role("group", name="Selected"), page.get_by_role("dialog")
    page.get_by_label("Select this page").check()
    expect(bar).to_contain_text("3 selected")
    page.get_by_role("searchbox").fill("job")
    expect(bar).to_contain_text("2 selected")  # What the search hides is not acted on.

    press(bar, "Pause")
    second.suspend()
    submit(page, "Pause")
    expect(dialog.get_by_role("alert")).to_have_text("1 failed, 1 done.")
    expect(dialog.get_by_role("listitem")).to_contain_text(
        [re.compile("job-2Failed.*suspended"), "job-1Done"]
    )
    second.wake()
    answer(page, "Pause")
    assert [each.info().state for each in (first, second, spared)] == ["paused", "paused", "running"]

    page.get_by_role("searchbox").fill("")
    row(page, "spared").get_by_role("link").press("x")
    expect(row(page, "job").filter(has_text="Paused")).to_have_count(2)
    press(bar, "Wake")
    expect(dialog).to_contain_text("leaves out 1 sandbox that is running")
    answer(page, "Cancel")
    page.get_by_label("Select spared").uncheck()
    page.keyboard.press("b")
    expect(bar).to_be_focused()
    press(bar, "Delete")
    answer(page, "Delete")
    expect(page.locator("tbody a")).to_have_text(["spared"])
    expect(bar).to_have_count(0)
    assert [info.id for info in tenant.client.list()] == [spared.id]


@pytest.mark.exhaustive
def test_a_click_is_not_lost_to_a_redraw(page, tenant):
    sign_in(page, tenant.http)
    page.evaluate(CHANGING_BUTTON)
    page.get_by_role("button", name="Version 1").hover()
    page.mouse.down()
    page.evaluate("void view.refresh()")
    page.mouse.up()
    assert page.evaluate("window.isClicked")
    expect(page.get_by_role("button", name="Version 2")).to_be_visible()


@pytest.mark.exhaustive
def test_cancelling_a_batch_starts_no_more_and_reports_the_rest(page, tenant, stopped):
    stopped(**{f"job-{number}": {} for number in range(5)})
    sign_in(page, tenant.http, "?q=job")
    expect(page.locator("tbody a")).to_have_count(5)
    held = []
    page.route("**/v1/sandboxes/*:start", lambda route: held.append(route))
    page.get_by_label("Select this page").check()
    press(page.get_by_role("group", name="Selected"), "Start")
    submit(page, "Start")
    eventually(lambda: page.title() and len(held) == 3, "the first requests")
    submit(page, "Cancel")
    for route in held:
        route.abort()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_have_text("3 failed, 2 not started.")
    assert len(held) == 3


@pytest.mark.exhaustive
def test_a_sandbox_is_renamed_from_the_list(page, tenant, stopped):
    stopped(taken={}).rename("old")
    sign_in(page, tenant.http)
    choose(page, "old", "Rename")
    submit(page, "Rename", Name="taken")
    expect(problem(page, "Name")).to_contain_text("The name 'taken' is taken")
    answer(page, "Rename", Name="new")
    expect(page.locator("tbody a")).to_have_text(["new", "taken"])
