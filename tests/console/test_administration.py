"""The pages for keys, projects, the audit log and egress profiles."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect

from space.model.credentials import Credential
from tests.harness.console import (
    MARKUP,
    PHONE,
    answer,
    choose,
    expect_off,
    go,
    press,
    problem,
    row,
    sign_in,
    submit,
    visit,
)

pytestmark = pytest.mark.browser


def keys_of(tenant):
    return {key["name"]: key for key in tenant.http.get("/v1/api-keys").json()["data"]}


def test_a_new_key_takes_an_admins_key_which_the_browser_does_not_keep(server, page, tenant):
    sign_in(page, tenant.http, "keys")
    token = page.evaluate("localStorage['space.token']")
    with server.http_with(token) as console:
        assert console.post("/v1/api-keys", json={"name": "ci"}).status_code == 403
    press(page, "New key")
    page.get_by_label("Role").select_option("read-only")
    for wrong, why in (
        (token, "An API key is spk_"),
        (Credential.API_KEY.new(), "not valid"),
        (tenant.key("member")["key"], "role admin"),
    ):
        submit(page, "Create", Name="ci", Your_API_key=wrong)
        expect(problem(page, "Your API key")).to_contain_text(why)
    submit(page, "Create", Your_API_key=f" {tenant.admin['key']} ")
    secret = page.get_by_role("dialog", name="The key ci").locator("code").inner_text()
    with server.http_with(secret) as http:
        assert http.get("/v1/whoami").json()["role"] == "read-only"
    assert keys_of(tenant)["ci"]["expires_at"]

    answer(page, "Done")
    expect(row(page, "Read-only")).to_contain_text("ci")
    assert page.evaluate("[{ ...localStorage }, { ...sessionStorage }]") == [{"space.token": token}, {}]
    expect(page.locator("dialog")).to_have_count(0)  # A closed one is removed a frame later.
    assert "spk_" not in page.content() + page.url


@pytest.mark.exhaustive
def test_the_form_writes_a_command_that_makes_the_same_key(server, page, tenant):
    tenant.http.post("/v1/projects", json={"name": "web"}).raise_for_status()
    sign_in(page, server.http, "keys")
    press(page, "Actions for default/local")
    expect_off(page.get_by_role("menuitem", name="Revoke"), "installation's own key")
    page.keyboard.press("Escape")
    page.get_by_role("combobox", name="Organization").select_option(tenant.name)
    choose(page, f"default/{tenant.admin['name']}", "Revoke")
    expect(page.get_by_role("dialog")).to_contain_text(f"last admin's key of {tenant.name}")
    expect(page.get_by_role("dialog")).not_to_contain_text("signed out")
    answer(page, "Cancel")
    press(page, "New key")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Name").fill("a; reboot")
    expect(dialog.locator("code")).to_contain_text("create NAME --org")
    dialog.get_by_label("Name").fill("deploy")
    for label, value in (("Project", "web"), ("Expires", "Never"), ("Role", "admin"), ("Operator", "yes")):
        dialog.get_by_role("combobox", name=label).select_option(value)
    program, *arguments = shlex.split(dialog.locator("code").inner_text())
    made = json.loads(server.cli(*arguments, "--json").stdout)
    fields = [made[name] for name in ("organization", "project", "name", "role", "is_operator", "expires_at")]
    assert [program, *fields] == ["space", tenant.name, "web", "deploy", "admin", True, None]
    answer(page, "Cancel")
    expect(row(page, "deploy")).to_contain_text("Admin, operator")


def test_revoking_ones_own_key_warns_and_is_never_part_of_a_batch(server, page, tenant):
    for name in ("old-1", "old-2"):
        tenant.key("member", name=name)
    with server.http_with(tenant.key("admin", name="own")["key"]) as http:
        sign_in(page, http, "keys")
    page.get_by_label("Select this page").check()
    page.get_by_label(f"Select default/{tenant.admin['name']}").uncheck()
    press(page, "Revoke")
    expect(page.get_by_role("dialog")).to_contain_text("leaves out the key that you are signed in with")
    answer(page, "Revoke")
    assert list(keys_of(tenant)) == [tenant.admin["name"], "own"]

    choose(page, "default/own", "Revoke")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("signed in with this key")
    press(page, "Revoke and sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert list(keys_of(tenant)) == [tenant.admin["name"]]


@pytest.mark.exhaustive
def test_a_project_is_made_and_deleted_in_the_organization_that_is_shown(server, page, tenant):
    def projects(http):
        return [project["name"] for project in http.get("/v1/projects").json()["data"]]

    operators_own = projects(server.http)
    with server.http_with(tenant.key("admin", is_operator=True)["key"]) as http:
        sign_in(page, http, f"organizations?q={tenant.name}")
    choose(page, tenant.name, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("will be signed out")
    answer(page, "Cancel")
    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()

    sign_in(page, server.http, f"organizations?q={tenant.name}")
    choose(page, tenant.name, "Its projects")
    press(page, "New project")
    submit(page, "Create", Name="default")
    expect(problem(page, "Name")).to_contain_text("already a project")
    answer(page, "Create", Name="Web")
    assert (projects(tenant.http), projects(server.http)) == (["default", "web"], operators_own)
    tenant.key("member", name="of-web", project="web")
    go(page, "web")
    expect(page.locator("tbody .row-link")).to_have_text(["of-web"])
    page.go_back()
    choose(page, "web", "Delete")
    answer(page, "Delete")
    assert projects(tenant.http) == ["default"]
    visit(page, "projects?organization=nowhere")
    expect(page.get_by_text("There is no organization nowhere")).to_be_visible()


def test_the_audit_log_is_filtered_and_paged_by_its_address(server, page, tenant):
    with server.http_with(tenant.key("read-only", name="reader")["key"]) as reader:
        reader.delete(f"/v1/templates/{MARKUP}")
    for number in range(110):
        tenant.http.delete(f"/v1/volumes/absent-{number}")
    subjects = page.locator("tbody .grow small")
    sign_in(page, tenant.http, "audit?outcome=failed")
    expect(subjects.first).to_have_text("/v1/volumes/absent-109")
    for turn, first in (("Older", 59), ("Older", 9), ("Newer", 59)):
        press(page, turn)
        expect(subjects.first).to_have_text(f"/v1/volumes/absent-{first}")
    page.reload()
    expect(subjects.first).to_have_text("/v1/volumes/absent-59")
    page.get_by_role("searchbox").fill("ABSENT-107")  # On a newer page than this.
    expect(subjects).to_have_text(["/v1/volumes/absent-107"])
    page.get_by_label("Before").fill("2001-01-01T00:00")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.go_back()
    expect(subjects).to_have_count(1)
    expect(page.get_by_label("Before")).to_have_value("")

    go(page, "Keys")
    choose(page, "default/reader", "Its audit log")
    expect(subjects).to_have_text([f"/v1/templates/{MARKUP}"])
    press(page, "Delete template")
    expect(page.get_by_role("dialog")).to_contain_text("Forbidden HTTP 403")
    assert page.locator("main img, dialog img").count() == 0


def test_a_member_is_told_why_and_leaves_no_forbidden_request(server, page, tenant):
    with server.http_with(tenant.key("member")["key"]) as member:
        sign_in(page, member)
    for name in ("Keys", "Projects", "Audit log"):
        go(page, name)
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        expect(page.get_by_text("This needs the role admin")).to_be_visible()
    visit(page, "disks")
    expect(page.get_by_text("This needs an operator's key")).to_be_visible()
    assert tenant.http.get("/v1/audit-events?outcome=forbidden").json()["data"] == []


@pytest.mark.exhaustive
def test_an_egress_profile_is_replaced_only_by_consent(server, page):
    def stored():
        return server.client.egress_profiles().get("team")

    sign_in(page, server.http, "egress-profiles")
    press(page, "New profile")
    submit(page, "Create", Name="team", Allowed_hosts="a.test\n*bad")
    expect(problem(page, "Allowed hosts")).to_contain_text("Entry 2")
    answer(page, "Create", Allowed_hosts="a.test:443,8443\n*.b.test")
    first = [{"domain": "a.test", "ports": [443, 8443]}, {"wildcard_domain": "*.b.test"}]
    expect(row(page, "team")).to_contain_text("API")
    choose(page, "team", "Edit")
    answer(page, "Save")
    assert stored() == first

    press(page, "New profile")
    submit(page, "Create", Name="team", Allowed_hosts="c.test")
    press(page.get_by_role("dialog", name="Replace the profile team?"), "Cancel")
    expect(page.get_by_role("dialog")).to_have_count(1)
    answer(page, "Cancel")
    assert stored() == first

    choose(page, "team", "Edit")
    server.http.put("/v1/egress-profiles/team", json={"allow": []}).raise_for_status()
    submit(page, "Save", Allowed_hosts="d.test")
    expect(page.get_by_role("dialog").last).to_contain_text("since this form was opened")
    assert stored() == []
    answer(page, "Save mine")
    assert stored() == [{"domain": "d.test"}]
    choose(page, "team", "Delete")
    answer(page, "Delete")
    assert stored() is None


@pytest.mark.exhaustive
def test_the_pages_fit_a_phone(server, page, tenant):
    long = "long-" * 12
    tenant.http.post("/v1/projects", json={"name": long}).raise_for_status()
    tenant.client.volumes.create(long, size_mib=64)
    with server.http_with(tenant.key("admin", name=long, is_operator=True)["key"]) as http:
        sign_in(page, http)
    page.set_viewport_size(PHONE)
    overflows = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth).length"
    for path in ("volumes", "keys", "projects", "audit", "disks"):
        visit(page, path)
        expect(page.get_by_role("table", name=re.compile(path[:4], re.IGNORECASE))).to_be_visible()
        assert page.locator("html, .scroller").evaluate_all(overflows) == 0, path
