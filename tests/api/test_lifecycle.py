"""The lifecycle's routes, as a client with no SDK sees them."""

import itertools

import pytest

from space.model.ids import IdKind
from tests.harness.api import queue_create
from tests.harness.http import attach, events, new_command, output_of, refusal
from tests.harness.waiting import eventually

WAIT = {"Prefer": "wait=200"}
HURRY = {"Prefer": "respond-async"}


@pytest.fixture
def sandbox(server):
    return server.client.create(memory_mib=256)


@pytest.fixture
def post(server, sandbox):
    return lambda action, headers=WAIT, **body: server.http.post(
        f"/v1/sandboxes/{sandbox.id}{action}", headers=headers, json=body or None
    )


def test_a_repeated_action_changes_nothing(post):
    for action, status in (
        ("/pause", "paused"),
        (":suspend", "suspended"),
        ("/wake", "ready"),
        (":start", "ready"),
    ):
        assert [post(action).json()["status"] for _ in range(2)] == [status] * 2
    first, second = (post(":fork", WAIT | {"Idempotency-Key": "fork"}, count=2).json() for _ in range(2))
    assert first == second
    assert first["operation"]["result"]["sandbox_ids"] == first["sandbox_ids"]
    assert (first["operation"]["result"]["type"], len(set(first["sandbox_ids"]))) == ("fork", 2)


def test_operations_run_in_order_and_are_judged_by_those_ahead(server, sandbox, post):
    accepted = [post(action, HURRY) for action in (":pause", ":checkpoint", ":suspend")]
    assert refusal(illegal := post(":pause"))[:2] == (409, "conflict")
    assert "cannot pause a sandbox that is suspended" in illegal.json()["message"]
    accepted += [post(":wake", HURRY), post(":pause")]
    done = [server.http.get(f"/v1/operations/{each.json()['operation_id']}").json() for each in accepted]
    assert [operation["result"]["state"] for operation in done] == [
        "paused",
        "paused",
        "suspended",
        "running",
        "paused",
    ]
    assert all(one["completed_at"] <= other["started_at"] for one, other in itertools.pairwise(done))
    [event] = server.http.get(f"/v1/operations/{done[2]['id']}/events").json()["data"]
    assert (event["event_type"], event["event"]["kind"]) == ("operation.completed", "suspend_sandbox")


def test_a_stream_waits_out_a_suspension_and_resumes_at_its_last_event(server, sandbox):
    command = new_command(server, sandbox, "echo one; until [ -e /go ]; do sleep 0.1; done; echo two")
    with attach(server, command) as response:
        stream = events(response)
        first = next(event for event in stream if event["type"] == "stdout")
        sandbox.suspend()
        assert next(stream)["type"] == "backend_reconnecting"
        with attach(server, command) as refused:
            assert refused.status_code == 409
        sandbox.wake()
        sandbox.run("touch /go")
        rest = list(stream)
    assert [event["type"] for event in rest] == ["backend_reconnected", "stdout", "process_exited", "closed"]
    assert (rest[1]["seq"], int(rest[1]["id"]) > int(first["id"]) + 1) == (2, True)
    with attach(server, command, Last_Event_ID=first["id"]) as response:
        assert output_of(events(response)) == b"two\n"


def test_a_waiting_stream_ends_with_its_sandbox(server, sandbox):
    with attach(server, new_command(server, sandbox, "sleep 1000")) as response:
        sandbox.pause()
        sandbox.delete()
        *_, error, closed = events(response)
    assert (error["code"], error["cause"], closed["reason"]) == ("backend_stream_error", "conflict", "error")


def test_a_fork_honours_none_of_its_parents_tokens(server, sandbox):
    ours = new_command(server, sandbox, "until [ -e /go ]; do sleep 0.1; done; hostname")
    with attach(server, ours):
        [child] = sandbox.fork()
    theirs = server.http.post(f"/v1/sandboxes/{child.id}/processes/{ours['process_id']}:attach").json()
    assert theirs["process_id"] == ours["process_id"] != theirs["session_id"]
    for command, other, each in ((theirs, ours, child), (ours, theirs, sandbox)):
        with attach(server, command, Authorization=f"Bearer {other['attach']['token']}") as response:
            assert response.status_code == 403
        each.run("touch /go")
        with attach(server, command) as response:
            assert output_of(events(response)).decode() == f"sbx-{each.id[-12:]}\n"


def test_snapshots_are_their_organizations_and_their_sandboxes(server, sandbox, post):
    snapshot_id = post(":checkpoint", name="v1.0").json()["snapshot_id"]
    assert refusal(post(":checkpoint", name="v1.0")) == (409, "conflict", "name")
    sandbox.suspend()
    automatic, named = server.http.get(f"/v1/sandboxes/{sandbox.id}/snapshots").json()["data"]
    assert (automatic["label"], named["label"], named["id"]) == (None, "v1.0", snapshot_id)
    assert server.http.get(f"/v1/sandboxes/{sandbox.id}/snapshots/{snapshot_id}").json() == named
    assert server.http.delete(f"/v1/snapshots/{automatic['id']}").status_code == 409
    assert refusal(server.http.post("/v1/sandboxes", json={"snapshot": automatic["id"]}))[2] == "snapshot"

    with server.http_with(server.key_for("another")) as another:
        assert another.get("/v1/snapshots").json()["data"] == []
        attempts = [
            another.get(f"/v1/snapshots/{snapshot_id}"),
            another.delete(f"/v1/snapshots/{snapshot_id}"),
            another.post("/v1/sandboxes", json={"snapshot": snapshot_id}),
            *(
                another.post(f"/v1/sandboxes/{sandbox.id}:{action}")
                for action in ("wake", "fork", "checkpoint", "start")
            ),
        ]
    neighbour = server.client.create(memory_mib=256)
    attempts.append(
        server.http.post(f"/v1/sandboxes/{neighbour.id}:rollback", json={"snapshot_name": snapshot_id})
    )
    assert {attempt.status_code for attempt in attempts} == {404}

    # A suspended sandbox does not depend on a checkpoint that was taken of it.
    server.client.delete_snapshot(sandbox.checkpoint())
    server.client.delete_snapshot(snapshot_id)
    eventually(
        lambda: len(server.sql("SELECT FROM snapshots WHERE sandbox_id = $1", sandbox.id)) == 1,
        "their collection",
    )
    server.empty_cache()
    assert post(":wake").json()["status"] == "ready"


STAGE = {"condition_set": "access_idle", "at": "1m", "action": "pause"}


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        ("", {"idle_action": "delete"}, "idle_action"),
        ("", {"idle_timeout": "1m", "timeout_seconds": 5}, "timeout_seconds"),
        ("", {"idle_timeout": "1m", "auto_lifecycle": {}}, "auto_lifecycle"),
        ("", {"max_lifetime": "0s"}, "max_lifetime"),
        ("", {"auto_lifecycle": {"stage": []}}, "auto_lifecycle.stage"),
        ("", {"auto_lifecycle": {"stages": [STAGE | {"action": "kill"}]}}, "auto_lifecycle.stages.action"),
        (
            "",
            {"auto_lifecycle": {"stages": [STAGE | {"condition_set": "unheard_of"}]}},
            "auto_lifecycle.stages.condition_set",
        ),
        ("", {"snapshot": IdKind.SNAPSHOT.new()}, "template"),
        (":batch_create", {"count": 1001}, "count"),
        (":batch_delete", {"metadata": {}}, "metadata"),
        (":batch_delete", {"metadata": {"a": 1}, "state": "failed"}, "state"),
        ("/ID:fork", {"count": 0}, "count"),
        ("/ID:fork", {"n": 2}, "n"),
        ("/ID:fork", {"network_policy": {}}, "network_policy"),
        ("/ID:checkpoint", {"name": "a/b"}, "name"),
        ("/ID:set_timeout", {"timeout": "5"}, "timeout"),
    ],
)
def test_bad_input_is_refused_by_name(api, route, body, field):
    body = {"template": "base", **body} if route in ("", ":batch_create") else body
    response = api.http.post(f"/v1/sandboxes{route.replace('ID', IdKind.SANDBOX.new())}", json=body)
    assert refusal(response) == (400, "invalid_request", field)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"resources": {}}, "body"),
        ({"memory_mib": 1024}, "memory_mib"),
        ({"resources": {"memory_mib": 2**24 + 1}}, "resources.memory_mib"),
        ({"resources": {"vcpu": 2, "disk_mib": 99_999}}, "resources.disk_mib"),
    ],
)
def test_a_bad_resize_is_refused_by_name(organization, body, field):
    sandbox_id = queue_create(organization.http).json()["sandbox_id"]
    response = organization.http.patch(f"/v1/sandboxes/{sandbox_id}", json=body)
    assert refusal(response) == (400, "invalid_request", field)


def test_a_drained_sandbox_still_wakes_on_use_after_old_operations_are_pruned(server, sandbox):
    sandbox.suspend()
    server.sql(
        """UPDATE operations SET completed_at = now() - interval '8 days', arguments = '{"cause": "drain"}'
        WHERE sandbox_id = $1""",
        sandbox.id,
    )
    server.http.post("/v1/garbage:collect").raise_for_status()
    left = server.sql("SELECT kind FROM operations WHERE sandbox_id = $1", sandbox.id)
    assert [row["kind"] for row in left] == ["suspend_sandbox"]
    assert sandbox.run("echo awake").stdout == "awake\n"
