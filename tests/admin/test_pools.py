"""Which pool a request changes, and which creates its hit rate counts."""

import json
import secrets

import pytest

from tests.harness.api import queue_create
from tests.harness.http import refusal
from tests.harness.rows import DIGEST
from tests.harness.tenants import Tenant
from tests.harness.waiting import eventually


@pytest.fixture
def other(api):
    """A second organization, on a server with no pools but the test's."""
    api.sql("DELETE FROM pools")
    tenant = Tenant(api)
    with tenant.http, tenant.client:
        yield tenant
    api.sql("DELETE FROM pools")


def build(api, tenant, **resources):
    """Points the tenant's `app` to a template that nobody else has."""
    api.sql(
        """
        WITH template AS (
            INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($1, $2, 1)
        ), name AS (
            INSERT INTO template_names (name, digest, organization_id)
            SELECT 'app', $1, id FROM organizations WHERE name = $3
        )
        INSERT INTO template_tags (name, tag, digest, organization_id)
        SELECT 'app', 'latest', $1, id FROM organizations WHERE name = $3
        ON CONFLICT (name, tag, organization_id) DO UPDATE SET digest = $1
        """,
        f"sha256:{secrets.token_hex(32)}",
        json.dumps(
            {
                "version": 1,
                "architecture": "x86_64",
                "rootfs": DIGEST,
                "min_disk_mib": 1,
                "resources": resources,
            }
        ),
        tenant.name,
    )


def send(api, method, tenant, template="app", **fields):
    which = {"template": template, "organization": tenant.name} | fields
    return api.http.request(method, "/v1/pools", **{"params" if method == "DELETE" else "json": which})


def stored(api, field="size"):
    listed = api.http.get("/v1/pools").json()["data"]
    return {pool["organization"]: pool[field] for pool in listed if pool["source"] == "api"}


def test_a_resize_changes_only_the_size_of_that_organizations_pool(api, organization, other):
    for tenant in (organization, other):
        build(api, tenant, memory_mib=256)
        assert send(api, "PUT", tenant, size=1).is_success
    assert send(api, "PATCH", other, memory_mib=256, size=5).is_success
    assert stored(api) == {organization.name: 1, other.name: 5}
    build(api, other, memory_mib=384)
    assert stored(api, "memory_mib") == {organization.name: 256, other.name: 384}

    assert send(api, "DELETE", other).is_success
    assert send(api, "PATCH", other, size=2).status_code == 404
    assert stored(api) == {organization.name: 1}
    logged = [event["action"] for event in other.http.get("/v1/audit-events").json()["data"]]
    assert logged[:4] == ["resize_pool", "delete_pool", "resize_pool", "set_pool"]


def test_pools_whose_templates_are_gone_stay_apart(api, organization, other):
    for tenant in (organization, other):
        build(api, tenant)
        assert send(api, "PUT", tenant, size=1).is_success
        tenant.client.templates.delete("app")
    assert stored(api) == {organization.name: 1, other.name: 1}
    assert send(api, "DELETE", other).is_success
    assert stored(api) == {organization.name: 1}


def test_a_pool_of_a_shared_template_is_not_removed_through_another_organization(api, organization, other):
    assert send(api, "PUT", organization, "base", vcpu=2, size=3).is_success
    for method, size in (("DELETE", {}), ("PATCH", {"size": 0})):
        refused = send(api, method, other, "base", vcpu=2, **size)
        assert refused.status_code == 404
        assert f"belongs to {organization.name}" in refused.text
    assert send(api, "PUT", other, "base", vcpu=2, size=1).is_success
    assert stored(api) == {other.name: 1}
    assert send(api, "DELETE", other, "base", vcpu=2).is_success
    assert stored(api) == {organization.name: 3}


def test_a_pool_that_may_not_replace_is_refused_under_any_spelling(api, organization, other):
    assert refusal(send(api, "PUT", organization, "base", size=1, replace=False))[1] == "conflict"
    assert send(api, "PUT", organization, "base", vcpu=2, size=3, replace=False).is_success
    other.client.templates.tag("base", "alias")
    refused = send(api, "PUT", other, "alias:latest", vcpu=2, size=1, replace=False)
    assert refused.status_code == 409
    assert f"base of the organization {organization.name}, with size 3" in refused.text
    assert stored(api) == {organization.name: 3}


def test_another_organizations_stock_template_must_have_been_used(api, other):
    assert f"{other.name} has not used it yet" in send(api, "PUT", other, "python", size=1).text


def test_only_users_creates_count(api, organization, other):
    build(api, organization)
    assert send(api, "PUT", organization, size=1).is_success
    ids = []
    for start, helper_for in (("pool", None), ("restore", None), ("pool", "bld_1"), ("boot", "vol_1")):
        ids.append(queue_create(organization.http, template="app").json()["sandbox_id"])
        # Its start would undo the state that is set below.
        started = "SELECT FROM operations WHERE sandbox_id = $1 AND started_at IS NOT NULL"
        eventually(lambda: api.sql(started, ids[-1]), "the create to start")  # noqa: B023
        api.sql("UPDATE sandboxes SET helper_for = $2 WHERE id = $1", ids[-1], helper_for)
        api.sql(
            "UPDATE operations SET state = 'succeeded', result = $2 WHERE sandbox_id = $1",
            ids[-1],
            json.dumps({"state": "running", "controller_response": {"start": start}}),
        )
    assert stored(api, "hits") == stored(api, "misses") == {organization.name: 1}
    for query, expected in (({}, ids), ({"include_helpers": False}, ids[:2])):
        listed = organization.http.get("/v1/operations", params=query).json()["data"]
        assert {operation["target_id"] for operation in listed} == set(expected)
