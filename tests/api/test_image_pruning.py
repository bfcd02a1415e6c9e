"""The last use of an imported image, and the removal of those that are unused."""

from datetime import UTC, datetime, timedelta

import pytest

from space import InvalidRequest
from tests.harness.api import DIGEST, queue_create
from tests.harness.tenants import Tenant
from tests.harness.waiting import eventually

HUB = "docker.io/library/"


def add_old(api, tenant, name, digit):
    """Adds the rows of a template that was made a month ago, and has not been used since."""
    api.sql(
        """
        WITH template AS (
            INSERT INTO templates (digest, manifest, min_disk_mib)
            SELECT $2, manifest, min_disk_mib FROM templates WHERE digest = $4 ON CONFLICT DO NOTHING
        ), owner AS (SELECT id FROM organizations WHERE name = $3), name AS (
            INSERT INTO template_names (name, digest, organization_id, used_at)
            SELECT $1, $2, id, now() - interval '30 days' FROM owner
        )
        INSERT INTO template_tags (name, tag, digest, organization_id) SELECT $1, 'latest', $2, id FROM owner
        """,
        name,
        f"sha256:{digit * 64}",
        tenant.name,
        DIGEST,
    )


def days_unused(tenant):
    listed = [info for info in tenant.client.templates.list() if info.last_used_at]
    return {info.name: round((datetime.now(UTC) - info.last_used_at) / timedelta(days=1)) for info in listed}


def create(tenant, image):
    return queue_create(tenant.http, template=None, image=image, pull="never").json()["sandbox_id"]


def test_only_the_organizations_unused_images_are_pruned_and_only_on_request(api, organization):
    other = Tenant(api)
    with other.http, other.client:
        names = [f"{HUB}stale", f"{HUB}live", f"{HUB}recent", f"{HUB}asked", "named"]
        for digit, name in zip("abcde", names, strict=True):
            add_old(api, organization, name, digit)
        add_old(api, other, f"{HUB}stale", "a")
        add_old(api, other, f"{HUB}live", "b")
        create(other, "stale")
        create(organization, "live")
        deleted = create(organization, "recent")
        organization.http.delete(f"/v1/sandboxes/{deleted}").raise_for_status()
        eventually(
            lambda: api.sql("SELECT FROM sandboxes WHERE id = $1 AND state = 'deleted'", deleted), "it"
        )
        organization.http.post("/v1/templates:import", json={"image": "asked"}).raise_for_status()
        assert days_unused(organization) == dict(zip(names, [30, 0, 0, 0, 30], strict=True))

        templates = organization.client.templates
        assert templates.prune() == templates.prune(unused_for="31d") == []
        with pytest.raises(InvalidRequest, match="unused_for"):
            templates.prune(unused_for="a week")
        done = api.cli("template", "prune", "--unused-for", "7d", SPACE_API_KEY=organization.admin["key"])
        assert (done.returncode, done.stdout) == (0, f"{HUB}stale:latest\n")
        assert days_unused(organization).keys() == set(names[1:])
        assert days_unused(other) == {f"{HUB}stale": 0, f"{HUB}live": 30}
