"""Pools, quotas and the overview. Cordon, drain and the queue are in tests/cluster/test_console.py."""

import re

import pytest
from playwright.sync_api import expect

from tests.harness.console import (
    answer,
    choose,
    expect_off,
    press,
    problem,
    row,
    sign_in,
    sql,
    submit,
    visit,
)
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
def pools(server):
    def listed():
        found = server.http.get("/v1/pools").json()["data"]
        return {(pool["organization"], pool["template"]): (pool["size"], pool["source"]) for pool in found}

    yield listed
    sql(server, "DELETE FROM pools")


def test_another_organizations_pool_is_added_resized_and_deleted(server, page, tenant, pools):
    tenant.client.templates.tag("base", "app")
    server.client.templates.tag("base", "app")
    try:
        own = pools()
        sign_in(page, server.http, "capacity")
        press(page, "New pool")
        submit(page, "Create", Organization="nobody")
        expect(problem(page, "Organization")).to_contain_text("no organization nobody")
        fields = {"Template": "app", "Memory": "256", "Sandboxes_to_keep_ready": "0"}
        answer(page, "Create", Organization=tenant.name, **fields)
        choose(page, f"the pool {tenant.name} / app", "Resize")
        answer(page, "Resize", Sandboxes_to_keep_ready="1")
        assert pools() == own | {(tenant.name, "app"): (1, "api")}
        expect(row(page, tenant.name)).to_contain_text("1 of 1")

        choose(page, f"the pool {tenant.name} / app", "Delete")
        answer(page, "Delete")
        assert pools() == own
    finally:
        server.client.templates.delete("app")


def test_a_pool_that_exists_is_replaced_only_by_consent(server, page, pools):
    sign_in(page, server.http, "capacity")
    press(page, "New pool")
    question = page.get_by_role("dialog", name="Replace that pool?")
    submit(page, "Create", Sandboxes_to_keep_ready="3")
    expect(question).to_contain_text("with size 0. Its size would become 3.")
    press(question, "Cancel")
    expect(question).to_have_count(0)
    assert pools() == {("default", "base"): (0, "settings")}
    submit(page, "Create", Sandboxes_to_keep_ready="0")
    press(question, "Replace")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert pools() == {("default", "base"): (0, "api")}


def test_a_quota_is_saved_exactly_and_one_below_use_asks(server, page, tenant):
    def quotas():
        return tenant.http.get("/v1/usage").json()["quotas"]

    exact = {"sandboxes": 0, "vcpu": None, "memory_mib": 1500, "storage_mib": 2**53 - 1}
    tenant.limit(**exact)
    sign_in(page, server.http, f"organizations?q={tenant.name.upper()}")
    expect(page.locator("tbody tr")).to_contain_text(["of 1,500 MiB"])
    expect(page.locator("tbody tr")).to_have_count(1)
    choose(page, tenant.name, "Edit quotas")
    answer(page, "Save")
    assert quotas() == exact

    choose(page, tenant.name, "Edit quotas")
    # Both happen while the form is open.
    tenant.limit(vcpu=7)
    tenant.client.volumes.create("data", size_mib=64)
    submit(page, "Save", Sandboxes="", Storage="63")
    question = page.get_by_role("dialog", name="Set a quota below current use?")
    expect(question).to_contain_text("Storage: 64 MiB in use, and the quota would be 63 MiB.")
    press(question, "Cancel")
    expect(question).to_have_count(0)
    assert quotas() == exact | {"vcpu": 7}
    submit(page, "Save")
    press(question, "Set anyway")
    expect(row(page, tenant.name)).to_contain_text("Over quota")
    assert quotas() == {"sandboxes": None, "vcpu": 7, "memory_mib": 1500, "storage_mib": 63}


@pytest.mark.exhaustive
def test_an_organization_is_made_and_deleted(server, page):
    sign_in(page, server.http, "organizations?q=acme")
    press(page, "New organization")
    submit(page, "Create", Name="default")
    expect(problem(page, "Name")).to_contain_text("already an organization")
    answer(page, "Create", Name="Acme", vCPUs="4")
    press(page, "acme")
    expect(page.get_by_role("dialog")).to_contain_text("vCPUs0 of 4")
    answer(page, "Close")
    choose(page, "acme", "Delete")
    answer(page, "Delete")
    expect(page.get_by_text("Nothing matches")).to_be_visible()


def test_an_operator_who_only_reads_sees_density_and_why_actions_are_off(server, page, tenant):
    tenant.client.create()
    with server.http_with(tenant.key("read-only", is_operator=True)["key"]) as http:
        sign_in(page, http, "activity")
    density = page.get_by_role("region", name="Density")
    eventually(
        lambda: f"paused{server.client.nodes.list()[0].sandboxes}and 0 warm" in density.text_content(),
        "the node's count of sandboxes",
    )
    expect(density).to_contain_text(re.compile(r"Held by each[1-9][\d.]* MiB"))
    expect(page.get_by_text("Nothing waits for room")).to_be_visible()

    for path, new, about, item in (
        ("capacity", "New pool", "local", "Drain"),
        (f"organizations?q={tenant.name}", "New organization", tenant.name, "Edit quotas"),
    ):
        visit(page, path)
        expect_off(page.get_by_role("button", name=new), "role admin")
        press(page, f"Actions for {about}")
        expect_off(page.get_by_role("menuitem", name=item), "role admin")
        page.keyboard.press("Escape")
