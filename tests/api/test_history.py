"""Lists of operations and relatives, and the looks into a sandbox that leave it undisturbed."""

from space.control.db import lineage
from tests.harness.waiting import eventually


def everything(server, path, **query):
    """One to a page."""
    page = server.http.get(path, params=query | {"limit": 1}).raise_for_status().json()
    cursor = page["next_cursor"]
    return page["data"] + (everything(server, path, **query | {"cursor": cursor}) if cursor else [])


def test_operations_are_listed_newest_first(server):
    other, sandbox = server.client.create(), server.client.create(env={"HIDDEN": "in-the-environment"})
    sandbox.pause()
    sandbox.delete()
    listed = everything(server, "/v1/operations", sandbox_id=sandbox.id)
    assert [each["kind"] for each in listed] == ["delete_sandbox", "pause_sandbox", "create_sandbox"]
    assert "in-the-environment" not in str(listed)
    creates = server.http.get("/v1/operations", params={"kind": "create_sandbox", "limit": 2}).json()["data"]
    assert [each["target_id"] for each in creates] == [sandbox.id, other.id]
    assert server.http.get("/v1/operations", params={"kind": "nap"}).status_code == 400


def test_a_family_stays_joined_through_those_that_are_gone(server):
    first, stranger = server.client.create(name="first"), server.client.create()
    middle, barren = first.fork(2)
    checkpoint = middle.checkpoint("kept")
    last = server.client.create(snapshot=checkpoint.id)
    middle.delete()
    barren.delete()

    def family(sandbox):
        listed = everything(server, f"/v1/sandboxes/{sandbox.id}/family")
        return {
            each["sandbox_id"]: (
                each["parent_id"],
                each["checkpoint_id"],
                [c["name"] for c in each["checkpoints"]],
            )
            for each in listed
        }

    joined = {
        first.id: (None, None, []),
        middle.id: (first.id, None, ["kept"]),
        last.id: (middle.id, checkpoint.id, []),
    }
    assert family(first) == family(last) == joined | {barren.id: (first.id, None, [])}
    assert family(stranger) == {stranger.id: (None, None, [])}

    server.sql("DELETE FROM sandboxes WHERE id = ANY ($1)", [middle.id, barren.id])  # As after a week.
    server.sql(lineage.PRUNE)
    assert family(last) == joined


def test_a_look_neither_wakes_a_sandbox_nor_keeps_it_awake(server):
    sandbox = server.client.create(idle_timeout="3s")
    at = f"/v1/sandboxes/{sandbox.id}"

    def look():
        return (
            server.http.get(f"{at}/processes", params={"passive": True}).status_code,
            server.http.post(f"{at}/files:list", json={"path": "/", "passive": True}).status_code,
            bool(server.http.get(f"{at}/stats").raise_for_status().json()["samples"]),
        )

    eventually(lambda: sandbox.run("true") and look() == (200, 200, True), "a look at it while it runs")
    eventually(lambda: look() and sandbox.info().state == "suspended", "idling")
    assert look() == (409, 409, False)
    assert sandbox.info().state == "suspended"
    sandbox.set_timeout("1h")  # Or it could be asleep again before the last look.
    assert server.http.get(f"{at}/processes").status_code == 200
    stats = server.http.get(f"{at}/stats").json()
    assert 0 < stats["samples"][-1]["used_memory_bytes"] < stats["memory_bytes"] == 512 << 20


def test_the_egress_log_can_be_read_newest_first(server):
    sandbox = server.client.create(network_policy={"egress": {}})
    for name in ("one.test", "two.test"):
        sandbox.run(["getent", "hosts", name])
    oldest = everything(server, "/v1/egress-events", sandbox_id=sandbox.id)
    assert {"one.test", "two.test"} <= {event["name"] for event in oldest}
    assert everything(server, "/v1/egress-events", sandbox_id=sandbox.id, order="newest") == oldest[::-1]


def test_lifecycle_events_can_be_read_newest_first(server):
    with server.client.create() as sandbox:
        path = f"/v1/sandboxes/{sandbox.id}/lifecycle-events"
    eventually(lambda: "delete_sandbox" in server.http.get(path).text, "the deletion")
    oldest = everything(server, path)
    assert len(oldest) > 3
    assert everything(server, path, order="newest") == oldest[::-1]
    assert everything(server, path, order="newest", after=oldest[1]["sequence"]) == oldest[:1:-1]
    assert server.http.get(path, params={"order": "newest", "after": "now"}).status_code == 400
