"""What each key sees of the queue."""

import re

from tests.harness.api import queue_create
from tests.harness.waiting import eventually


def groups(http, **query):
    return http.get("/v1/queue", params=query).json()["data"]


def test_waiters_are_counted_within_a_keys_reach_and_are_no_nodes_machines(api, organization):
    ids = [
        queue_create(organization.http, resources={"memory_mib": mib}).json()["sandbox_id"]
        for mib in (256, 384)
    ]
    [group] = eventually(
        lambda: [each for each in groups(organization.http) if each["count"] == 2], "both to wait"
    )
    assert (group["kind"], group["memory_mib"], group["sandbox_id"]) == ("create_sandbox", 640, ids[0])
    assert re.search("no node|others are ahead", group["reason"])  # Other tests leave their waiters.

    def seen(http, **query):
        return organization.name in [each["organization"] for each in groups(http, **query)]

    assert seen(api.http)
    assert not seen(api.http, organization="default")
    assert organization.http.get("/v1/queue", params={"organization": "default"}).status_code == 404
    organization.http.post("/v1/projects", json={"name": "apart"}).raise_for_status()
    for project, is_seen in (("default", True), ("apart", False)):
        with api.http_with(organization.key("read-only", project=project)["key"]) as http:
            assert seen(http) == is_seen

    # On a single host, a create has its node from the start.
    before = api.client.nodes.list()[0].sandboxes
    api.sql("UPDATE sandboxes SET node = 'lost' WHERE id = ANY ($1)", ids)
    try:
        assert api.client.nodes.list()[0].sandboxes == before
    finally:
        api.sql("UPDATE sandboxes SET node = NULL WHERE id = ANY ($1)", ids)
