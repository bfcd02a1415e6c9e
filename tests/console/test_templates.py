"""Templates and builds."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import (
    MARKUP,
    answer,
    expect_off,
    go,
    press,
    problem,
    row,
    sign_in,
    state,
    submit,
    visit,
)

pytestmark = pytest.mark.browser


def builds(tenant):
    return [build["template"] for build in tenant.http.get("/v1/template-builds").json()["data"]]


def test_a_failed_build_keeps_its_dockerfile_and_counts_as_no_create(server, page, tenant):
    def counted():
        metrics = server.http.get("/metrics").text.splitlines()
        return (
            [(pool["hits"], pool["misses"]) for pool in server.http.get("/v1/pools").json()["data"]],
            [line for line in metrics if line.startswith("space_create_duration_seconds_count")],
        )

    before, dockerfile = counted(), f"FROM base\nRUN echo '{MARKUP}' $((6*7)); exit 3"
    sign_in(page, tenant.http, "templates")
    press(page, "New build")
    submit(page, "Build", Name="app", Dockerfile="FROM base\nRUM true")
    expect(problem(page, "Dockerfile")).to_contain_text("Line 2")
    answer(page, "Cancel", Dockerfile=dockerfile)
    press(page, "New build")
    answer(page, "Build")
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 42")
    expect(state(page)).to_have_text("Failed")

    page.reload()
    expect(page.get_by_role("region", name="Dockerfile")).to_have_text(dockerfile)
    press(page, "Edit and build again")
    form = page.get_by_role("dialog")
    expect(form.get_by_label("Name")).to_have_value("app")
    expect(form.get_by_label("Dockerfile")).to_have_value(dockerfile)
    answer(page, "Cancel")

    assert tenant.http.get("/v1/operations", params={"kind": "create_sandbox"}).json()["data"]
    assert counted() == before
    go(page, "Activity")
    expect(page.get_by_text("No creates this week")).to_be_visible()


def test_a_build_under_a_name_that_exists_asks_first(page, tenant):
    sign_in(page, tenant.http, "templates")
    press(page, "New build")
    tenant.client.templates.tag("base", "late")  # The page has not listed it.
    for name, why in (("base", "comes with the server"), ("late", "already a template")):
        submit(page, "Build", Name=name, Dockerfile="FROM space/missing")
        question = page.get_by_role("dialog", name=f"Replace {name}?")
        expect(question).to_contain_text(why)
        press(question, "Cancel")
        expect(page.get_by_role("dialog")).to_have_count(1)
    assert builds(tenant) == []
    submit(page, "Build")
    press(question, "Replace")
    expect(state(page)).to_have_text("Failed")
    assert builds(tenant) == ["late:latest"]


@pytest.mark.exhaustive
def test_editing_a_build_says_what_was_not_kept_and_a_reader_is_told_why_not(server, page, tenant):
    body = {
        "template": "app:v2",
        "dockerfile": "FROM space/missing\r\nENV A=hunter2",
        "build_args": {"A": "1"},
    }
    build = f"builds/{tenant.http.post('/v1/template-builds', json=body).json()['id']}"
    sign_in(page, tenant.http, build)
    press(page, "Edit and build again")
    expect(page.get_by_role("dialog")).to_contain_text("also had: build args")
    answer(page, "Build", Dockerfile="FROM space/mended")
    expect(page.get_by_role("region", name="Dockerfile")).to_have_text("FROM space/mended")
    expect(state(page)).to_have_text("Failed")
    assert builds(tenant) == ["app:v2"] * 2

    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    with server.http_with(tenant.key("read-only")["key"]) as http:
        assert http.get(f"/v1/template-{build}/dockerfile").status_code == 403
        sign_in(page, http, build)
    expect_off(page.get_by_role("button", name="Edit and build again"), "role member")
    visit(page, "templates")
    expect_off(page.get_by_role("button", name="New build"), "role member")


@pytest.mark.exhaustive
def test_templates_are_searched_and_deleted_several_at_a_time(page, tenant):
    for name in ("old-base", "old-based:v1", "kept"):
        tenant.client.templates.tag("base", name)
    sign_in(page, tenant.http, "templates")
    press(page, "old-based")
    expect(page.get_by_role("dialog")).to_contain_text("Tagsv1")
    answer(page, "Close")
    page.get_by_label("Select kept").check()
    page.get_by_role("searchbox").fill("base")
    expect(row(page, "kept")).to_have_count(0)
    page.get_by_label("Select this page").check()
    press(page.get_by_role("group", name="Selected"), "Delete")
    expect(page.get_by_role("dialog", name="Delete 2 templates?")).to_contain_text("stay: base")
    answer(page, "Delete")
    expect(row(page, "old-")).to_have_count(0)
    assert [each.name for each in tenant.client.templates.list() if each.last_used_at] == ["kept"]

    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("base")
    expect(page.get_by_label("Select base", exact=True)).to_be_visible()
    expect(row(page, "kept")).to_have_count(0)
