"""What a snapshot's record says. test_lifecycle.py tests real snapshots."""

from space.control.db import sandboxes, snapshots
from space.model.lifecycle import OperationKind
from tests.harness.api import queue_create


async def add_checkpoint(connection, sandbox_id, name):
    sandbox = await sandboxes.find(connection, sandbox_id)
    snapshot_id = await snapshots.insert(connection, sandbox, OperationKind.CHECKPOINT, name)
    await connection.execute("UPDATE snapshots SET state = 'ready' WHERE id = $1", snapshot_id)
    return snapshot_id


def test_a_snapshot_says_where_it_came_from_even_when_that_is_gone(api, organization):
    def origin():
        [listed] = organization.http.get("/v1/snapshots").json()["data"]
        assert organization.http.get(f"/v1/snapshots/{snapshot_id}").json() == listed
        return [listed[name] for name in ("project", "sandbox_name", "is_sandbox_deleted", "is_build_cache")]

    sandbox_id = queue_create(organization.http, name="source").json()["sandbox_id"]
    snapshot_id = api.run(add_checkpoint, sandbox_id, "kept")
    assert origin() == ["default", "source", False, False]
    organization.client.connect(sandbox_id).delete()
    assert origin() == ["default", "source", True, False]
    api.sql("DELETE FROM sandboxes WHERE id = $1", sandbox_id)
    api.sql(
        "INSERT INTO build_cache SELECT organization_id, 'step', id FROM snapshots WHERE id = $1", snapshot_id
    )
    assert origin() == ["default", None, True, True]

    organization.client.delete_snapshot(snapshot_id)
    assert organization.http.get("/v1/audit-events").json()["data"][0]["subject"] == "kept"
