"""Every page in the console's table of routes, and each of its tabs, at a phone's width and by keyboard."""

import re

import pytest
from playwright.sync_api import expect

from space import policy
from tests.harness.console import PHONE, sign_in, visit
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser

LONG = "a_name_that_is_far_too_long_for_a_phone_and_has_no_break_in_it"
UNNAMED = re.compile(r"- (button|link|textbox|searchbox|checkbox|combobox|spinbutton)( \[.*\])?(:.*)?$", re.M)

ROUTES = """async () => (await import("./routes.js")).ROUTES.map(({ path, menu }) => [path, menu?.label])"""
# A hidden page asks the server nothing, so it is not redrawn under the keys.
SET_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
WATCH_FOCUS = """() => addEventListener("keyup", () => {
    const { left, right } = document.activeElement.getBoundingClientRect();
    if (right > 0 && left < innerWidth) window.reached?.add(document.activeElement);
})"""
START = """(root) => {
    window.reached = new Set();
    root.focus();
    return controlsIn(root).length;
}"""
# What a mouse can press counts too, so that a click handler on plain text is found.
CONTROLS_IN = """() => {
    const CONTROL = "a[href], button, input, select, textarea, summary, [tabindex='0']";
    const isMouseOnly = (each) =>
        getComputedStyle(each).cursor === "pointer" && !each.closest(`${CONTROL}, label`);
    window.controlsIn = (root) => [...root.querySelectorAll("*")].filter((each) =>
        (each.matches(CONTROL) || isMouseOnly(each)) && each.checkVisibility() && !each.disabled);
}"""
MISSED = """(root) => controlsIn(root).filter((each) => !reached.has(each)).map((each) => each.outerHTML)"""
OVERFLOW = """(root) => Math.max(...[document.documentElement, root, ...root.querySelectorAll(".card")].map(
    (each) => each.scrollWidth - each.clientWidth))"""
SPOIL = """(root) => {
    const [button, text] = ["button", "div"].map((tag) => root.appendChild(document.createElement(tag)));
    text.append("Press here");
    Object.assign(text.style, { cursor: "pointer", width: "500px" });
}"""


@pytest.fixture
def ids(tenant):
    """Something for each page to show, and an id for each prefix that a route takes."""
    volume = tenant.client.volumes.create(LONG, size_mib=64)
    secret = {"value": "a-secret-value", "hosts": [f"{'x' * 60}.test"]}
    tenant.http.put(f"/v1/secrets/{LONG}", json=secret).raise_for_status()
    sandbox = tenant.client.create(
        name=LONG, metadata={LONG: LONG}, network_policy=policy([f"{'x' * 60}.test"])
    )
    sandbox.run(f"touch {LONG}; echo {LONG}{LONG}; getent hosts {'y' * 60}.test; true").check()
    sandbox.checkpoint(LONG)
    build = {"template": LONG.replace("_", "-"), "dockerfile": "FROM base\nRUN sleep 600"}
    build_id = tenant.http.post("/v1/template-builds", json=build).raise_for_status().json()["id"]
    tenant.http.post(f"/v1/template-builds/{build_id}:cancel").raise_for_status()
    eventually(lambda: tenant.http.get(f"/v1/template-builds/{build_id}").json()["completed_at"], "its end")
    return {"sbx": sandbox.id, "bld": build_id, "vol": volume.id}


def faults_of(page, root):
    expect(page.locator(".loading:visible")).to_have_count(0)
    page.evaluate(SET_HIDDEN, True)
    count = root.evaluate(START)
    # More rounds, since a control can have several stops, and a last redraw can replace them all.
    for _ in range(4):
        for _ in range(count + 2):
            page.keyboard.press("Tab")
        if not (missed := root.evaluate(MISSED)):
            break
    faults = [f"Tab does not reach {each[:200]}" for each in missed]
    faults += [f"a {match[1]} has no name" for match in UNNAMED.finditer(root.aria_snapshot())]
    if (overflow := root.evaluate(OVERFLOW)) > 0:
        faults.append(f"it is {overflow} px too wide")
    page.evaluate(SET_HIDDEN, False)
    return faults


def open_from_the_menu(page, label):
    page.get_by_role("button", name="Menu", exact=True).press("Enter")
    link = page.get_by_role("navigation", name="Main").get_by_role("link", name=label, exact=True)
    expect(link).to_be_in_viewport()
    link.press("Enter")
    expect(page.locator(".side [aria-current]")).to_have_text(label)
    expect(link).to_be_hidden()


def test_every_page_fits_a_phone_and_works_by_keyboard(server, page, tenant, ids):
    page.set_viewport_size(PHONE)
    with server.http_with(tenant.key("admin", is_operator=True)["key"]) as http:
        sign_in(page, http)
    page.evaluate(CONTROLS_IN)
    page.evaluate(WATCH_FOCUS)
    main, dialog, faults = page.get_by_role("main"), page.get_by_role("dialog"), {}
    for path, label in page.evaluate(ROUTES):
        if label:
            open_from_the_menu(page, label)
        else:
            before = main.locator("> *").element_handle()
            visit(page, re.sub(r":(\w+)", lambda match: ids[match[1]], path))
            before.wait_for_element_state("hidden")
        expect(main.get_by_role("heading", level=1)).to_be_visible()
        faults[path] = faults_of(page, main)
        for tab in main.locator(".tabs a").all():
            tab.press("Enter")
            expect(tab).to_have_attribute("aria-current", "page")
            faults[f"{path}, {tab.inner_text()}"] = faults_of(page, main)
        if main.locator("[aria-keyshortcuts=n]").count():
            main.press("n")
            expect(dialog).to_be_visible()
            faults[f"{path}, its form"] = faults_of(page, dialog)
            page.keyboard.press("Escape")
            expect(dialog).to_have_count(0)
    assert "sandboxes/:sbx, Files" in faults
    assert {where: found for where, found in faults.items() if found} == {}

    visit(page, "nowhere")
    expect(main).to_contain_text("There is no such page")
    main.evaluate(SPOIL)
    assert re.fullmatch(
        "Tab does not .*Press here.*;a button has no name;.* too wide", ";".join(faults_of(page, main))
    )
