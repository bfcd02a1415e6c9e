"""The pages for snapshots, volumes and disks."""

import pytest
from playwright.sync_api import expect

from tests.harness.console import (
    MARKUP,
    answer,
    choose,
    expect_off,
    go,
    press,
    problem,
    row,
    sign_in,
    sql,
    state,
    submit,
    visit,
)

pytestmark = pytest.mark.browser


def item(page, name):
    return page.get_by_role("menuitem", name=name)


def names(page):
    return page.locator("tbody .row-link")


def test_snapshots_serve_their_sandbox_and_outlive_it(page, tenant):
    sandbox = tenant.client.create(name=MARKUP)
    for name in ("first", "second"):
        sandbox.files.write("/tmp/state", name)
        sandbox.checkpoint(name)
    sandbox.suspend()
    sign_in(page, tenant.http, "snapshots")
    expect(names(page)).to_have_text(["Last suspend", "second", "first"])
    press(page, f"Actions for Last suspend of {MARKUP}")
    expect_off(item(page, "Delete"), "only to wake its sandbox")
    page.keyboard.press("Escape")
    page.get_by_label("Select this page").check()
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text("leaves out 1 suspend")
    answer(page, "Cancel")
    choose(page, f"first of {MARKUP}", "Roll back to it")
    answer(page, "Roll back")
    assert sandbox.files.read_text("/tmp/state") == "first"

    sandbox.delete()
    visit(page, "snapshots?show=deleted&q=second")
    page.reload()
    expect(names(page)).to_have_text(["second"])
    expect(row(page, "second")).to_contain_text(f"{MARKUP} Deleted")
    press(page, f"Actions for second of {MARKUP}")
    expect_off(item(page, "Roll back"), "sandbox is deleted")
    item(page, "New sandbox from it").click()
    answer(page, "Create", Name="restored")
    expect(state(page)).to_have_text("Running")
    [restored] = tenant.client.list()
    assert tenant.client.connect(restored.id).files.read_text("/tmp/state") == "second"

    go(page, "Snapshots")
    page.get_by_label("Select this page").check()
    press(page, "Delete")
    answer(page, "Delete")
    expect(page.get_by_text("No snapshots yet")).to_be_visible()
    assert tenant.client.snapshots() == []


@pytest.mark.exhaustive
def test_a_volume_is_made_mounted_and_released_only_from_the_writer_named(server, page, tenant):
    volumes = tenant.client.volumes
    sign_in(page, tenant.http, "volumes")
    press(page, "New volume")
    page.get_by_label("Unit").select_option("MiB")
    submit(page, "Create", Name="data", Size="1")
    expect(problem(page, "Size")).to_contain_text("at least")
    answer(page, "Create", Size="32")
    choose(page, "default/data", "Enlarge")
    submit(page, "Enlarge", Size="31")
    expect(problem(page, "Size")).to_contain_text("cannot shrink")
    answer(page, "Enlarge", Size="64")
    expect(row(page, "data")).to_contain_text("64 MiB")

    choose(page, "default/data", "New sandbox with it")
    answer(page, "Create", Name="writer", Mount_at="/work")
    expect(state(page)).to_have_text("Running")
    writer = tenant.client.connect(volumes.get("data").writer_id)
    writer.run("mountpoint /work").check()
    go(page, "Volumes")
    press(page, "Actions for default/data")
    expect_off(item(page, "Delete"), "writer writes to it")
    item(page, "Release").click()
    volumes.release("data")
    successor = tenant.client.create(volumes={"/work": "data"})
    submit(page, "Release")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("Another sandbox")
    assert volumes.get("data").writer_id == successor.id
    answer(page, "Cancel")

    expect(row(page, "data")).to_contain_text(successor.id[-12:])
    choose(page, "default/data", "Release")
    answer(page, "Release")
    assert volumes.get("data").writer_id is None
    sql(server, "UPDATE volumes SET failure = $2 WHERE id = $1", volumes.get("data").id, MARKUP)
    visit(page, "volumes?show=unsaved")
    page.reload()
    expect(row(page, "data")).to_contain_text(f"Save failed: {MARKUP}")


def test_an_admin_deletes_the_volume_of_the_project_that_was_chosen(server, page, tenant):
    tenant.http.post("/v1/projects", json={"name": "web"}).raise_for_status()
    own = tenant.client.volumes.create("data", size_mib=64)
    with server.http_with(tenant.key("member", project="web")["key"]) as web:
        for name in ("data", "logs", "cache"):
            web.post("/v1/volumes", json={"name": name, "size_mib": 64}).raise_for_status()
    sign_in(page, tenant.http, "volumes")
    choose(page, "web/data", "Delete")
    answer(page, "Delete")
    expect(names(page)).to_have_text(["cache", "logs", "data"])

    page.get_by_label("Select this page").check()
    page.get_by_role("searchbox").fill("web")
    expect(page.get_by_text("2 selected")).to_be_visible()
    press(page, "Delete")
    answer(page, "Delete")
    assert tenant.client.volumes.list() == [own]

    with server.http_with(tenant.key("read-only")["key"]) as reader:
        press(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        sign_in(page, reader, "volumes")
    expect_off(page.get_by_role("button", name="New volume"), "role member")
    press(page, "Actions for default/data")
    for name in ("New sandbox", "Enlarge", "Delete"):
        expect_off(item(page, name), "role member")


@pytest.mark.exhaustive
def test_an_operator_sees_the_disk_and_collects_garbage(server, page):
    sign_in(page, server.http, "disks")
    expect(row(page, "Layers").first).to_contain_text("iB")
    press(page, "Collect garbage")
    submit(page, "Collect")
    expect(page.get_by_role("dialog", name="Removed")).to_contain_text("Volumes")
    [request] = server.http.get("/v1/audit-events?search=collect_garbage&limit=1").json()["data"]
    assert (request["status"], request["by_console"]) == (200, True)
