"""What a user does in the web console, for the browser tests."""

import re
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
PHONE = {"width": 375, "height": 700}


def sign_in(page, http, then=""):
    page.goto(http.post("/v1/sign-in-links").json()["url"])
    expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
    if then:
        visit(page, then)


def visit(page, path):
    page.goto(f"{page.url.partition('#')[0]}#/{path}")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def submit(page, verb, **fields):
    """Fills in the topmost dialog, and presses its button."""
    dialog = page.get_by_role("dialog").last
    for label, value in fields.items():
        dialog.get_by_label(label.replace("_", " ")).fill(value)
    press(dialog, verb)


def answer(page, verb, **fields):
    """Also waits until no dialog is left."""
    submit(page, verb, **fields)
    expect(page.get_by_role("dialog")).to_have_count(0)


def problem(page, label):
    """The error beside a field."""
    return page.locator(".field").filter(has=page.get_by_label(label)).get_by_role("alert")


def expect_off(control, why):
    expect(control).to_be_disabled()
    expect(control).to_have_accessible_description(re.compile(why))


def choose(page, about, item):
    press(page, f"Actions for {about}")
    page.get_by_role("menuitem", name=item).click()


def run(page, line, expected):
    expect(page.get_by_role("status").filter(has_text=re.compile("^Connected"))).to_be_visible()
    page.locator(".xterm").click()
    page.keyboard.type(f"{line}\n")
    expect(page.locator(".xterm-rows")).to_contain_text(expected)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def state(page):
    return page.locator(".page-head .badge")


def sql(server, *statement):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(server.sql, *statement).result()
