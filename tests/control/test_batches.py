"""Many sandboxes at once, on a host with room for three."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from space import AsyncClient, CapacityUnavailable, Client, Sandbox
from tests.harness.server import installed
from tests.harness.waiting import eventually

SMALL = {"memory_mib": 128}
_BLOCKED = """
    SELECT FROM waiters JOIN operations ON id = operation_id
    WHERE completed_at IS NULL AND blocked_at IS NOT NULL
"""


@pytest.fixture(scope="module")
def small_server(data_dirs):
    with installed(data_dirs(), runtimes="gvisor", memory_capacity_mib=1050, memory_overcommit=1) as made:
        made.up()
        yield made


@pytest.fixture
def client(small_server):
    yield small_server.client
    for info in small_server.client.list():
        small_server.http.delete(f"/v1/sandboxes/{info.id}")
    small_server.assert_no_leaks()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)  # After a failure, its calls wait until their sandboxes are deleted.


def queued(server, count):
    """Waits until that many sandboxes say that they wait for room, and returns them, oldest first."""

    def find():
        listed = reversed(server.http.get("/v1/sandboxes").json()["data"])
        ids = [each["id"] for each in listed if each["conditions"][-1]["condition_type"] == "queued"]
        return len(ids) == count and [Sandbox(each, server.client) for each in ids]

    return eventually(find, f"{count} in the queue")


def wait_blocked(server):
    """Until the first waiter has been refused in its turn, those behind may try along with it."""
    eventually(lambda: server.sql(_BLOCKED), "a refusal at the front of the queue")


def test_a_batch_is_deleted_by_its_metadata(small_server, client):
    ours = client.create_many(2, metadata={"run": 7, "done": True}, **SMALL)
    other = client.create(metadata={"run": 7}, **SMALL)
    with Client(small_server.url, small_server.key_for("another")) as another:
        assert another.delete_many(metadata={"run": 7}) == []
    assert client.delete_many(metadata={"run": 7, "done": True}) == [sandbox.id for sandbox in ours]
    assert [info.id for info in client.list()] == [other.id]


def test_a_repeated_batch_is_the_same_batch(small_server, client):
    body, key = (
        {"template": "base", "memory_mb": 128, "count": 4, "queue_timeout": "0s"},
        {"Idempotency-Key": "batch", "Prefer": "wait=200"},
    )
    first, second = (
        small_server.http.post("/v1/sandboxes:batch_create", json=body, headers=key).json() for _ in range(2)
    )
    assert first == second
    assert sorted(item["status"] for item in first["data"]) == ["failed", "ready", "ready", "ready"]


def test_a_batch_or_a_fork_that_does_not_fit_leaves_nothing(small_server, client, threads):
    parent = client.create(**SMALL)
    forking = threads.submit(parent.fork, 3)
    eventually(lambda: len(client.list(state="running")) == 3, "two children")
    queued(small_server, 1)[0].delete()
    with pytest.raises(CapacityUnavailable, match="deleted while it waited"):
        forking.result()
    assert [(info.id, info.state) for info in client.list()] == [(parent.id, "running")]
    with pytest.raises(CapacityUnavailable, match="the host is full"):
        client.create_many(3, queue_timeout=0, **SMALL)
    eventually(lambda: len(client.list()) == 1, "the batch to go")
    assert len(parent.fork(2)) == 2


def test_a_call_to_a_suspended_sandbox_waits_for_room_ahead_of_creates(small_server, client, threads):
    sleeper = client.create(idle_timeout="1h", **SMALL)
    sleeper.suspend()
    others = client.create_many(3, **SMALL)
    with small_server.spawn("create", "--memory", "128", text=True) as creating:
        try:
            assert creating.stderr.readline().startswith("space: waiting for room: the host is full")
            wait_blocked(small_server)
            calling = threads.submit(sleeper.run, "echo awake")
            queued(small_server, 2)
            others[0].delete()
            assert calling.result().stdout == "awake\n"
            [created] = queued(small_server, 1)
            sleeper.delete()
            assert creating.stdout.read().strip() == created.id
        finally:
            creating.kill()


@pytest.mark.exhaustive
def test_waiters_outlast_a_restart_and_do_not_hold_up_a_shutdown(small_server, client):
    parent, leaving, _ = client.create_many(3, **SMALL)
    [first] = client.create_many(1, wait=False, **SMALL)
    [patient] = client.create_many(1, wait=False, queue_timeout="1h", **SMALL)
    queued(small_server, 2)
    small_server.kill("api")
    leaving.delete()
    first.wait_ready()
    client.create_many(1, wait=False, **SMALL)
    small_server.http.post(f"/v1/sandboxes/{parent.id}:fork", json={}, headers={"Prefer": "respond-async"})
    queued(small_server, 3)
    small_server.cli("down")
    small_server.up()

    def states():
        return {info.id: info.state for info in small_server.client.list()}

    eventually(lambda: states()[patient.id] == "running", "the create with a timeout of its own")
    assert sorted(states().values()) == ["running", "suspended", "suspended", "suspended"]


def test_queued_creates_each_get_their_turn(small_server, client):
    async def work(sandbox):
        async with await sandbox.wait_ready():
            return (await sandbox.run("hostname")).stdout

    async def run_all():
        async with AsyncClient(small_server.url, small_server.api_key) as asynchronous:
            batch = await asynchronous.create_many(8, wait=False, **SMALL)
            return await asyncio.gather(*map(work, batch))

    assert len(set(asyncio.run(run_all()))) == 8


def test_the_queue_is_in_order_and_can_be_left(small_server, client):
    running = client.create_many(3, **SMALL)
    with pytest.raises(CapacityUnavailable, match="no room within queue_timeout: the host is full"):
        client.create(queue_timeout=0.5, **SMALL)
    waiting = []
    for _ in range(4):
        waiting += client.create_many(1, wait=False, **SMALL)
        queued(small_server, len(waiting))
    depth = 'space_queue_depth{kind="create"} 4.0'
    eventually(lambda: depth in small_server.http.get("/metrics").text, "the gauge")
    for left in (waiting.pop(2), waiting.pop(0)):
        left.delete()
        with pytest.raises(CapacityUnavailable, match="deleted while it waited"):
            left.wait_ready()
    wait_blocked(small_server)
    running[0].delete()
    waiting[0].wait_ready()
    assert [each.id for each in queued(small_server, 1)] == [waiting[1].id]


def test_a_follower_misses_no_event_across_a_restart(small_server, client):
    with client.events(metadata={"watched": True}) as events:
        client.create(**SMALL)
        sandbox = client.create(metadata={"watched": True}, **SMALL)
        seen = list(islice(events, 3))
        small_server.kill("api")
        sandbox.suspend()
        sandbox.delete()
        seen += islice(events, 6)
    assert [event.operation or event.type for event in seen] == [
        "sandbox.creating",
        "sandbox.running",
        "create_sandbox",
        "sandbox.suspending",
        "sandbox.suspended",
        "suspend_sandbox",
        "sandbox.deleting",
        "sandbox.deleted",
        "delete_sandbox",
    ]
    with sandbox.events(after=seen[3].sequence) as again:
        assert list(islice(again, 5)) == seen[4:]
    with small_server.spawn("events", sandbox.id, "--after", "0", "--json") as following:
        assert json.loads(following.stdout.readline() or following.stderr.read())["state"] == "creating"
        following.terminate()
    with small_server.http_with(small_server.key_for("another")) as another:
        assert another.get("/v1/lifecycle-events").json()["data"] == []
        assert another.get(f"/v1/sandboxes/{sandbox.id}/lifecycle-events").status_code == 404


def test_a_suspended_writer_is_deleted_and_its_volume_saved_on_a_full_host(client):
    client.volumes.create("data", size_mib=16)
    writer = client.create(volumes={"/data": "data"}, **SMALL)
    writer.run("echo kept >/data/file").check()
    writer.suspend()
    filler = client.create()
    with pytest.raises(CapacityUnavailable, match="the host is full"):
        client.create(queue_timeout=0, **SMALL)
    writer.delete()
    filler.delete()
    with client.create(volumes={"/data": "data:ro"}, **SMALL) as reader:
        assert reader.files.read_text("/data/file") == "kept\n"
    client.volumes.delete("data")
