"""Many sandboxes at once, on a host with room for three."""

import asyncio
import json
from itertools import islice

import pytest

from space import AsyncClient, CapacityUnavailable, Client
from tests.harness.server import installed
from tests.harness.waiting import eventually

SMALL = {"memory_mib": 128}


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


def test_a_batch_is_deleted_by_its_metadata(small_server, client):
    ours = client.create_many(2, metadata={"run": 7, "done": True}, **SMALL)
    other = client.create(metadata={"run": 7}, **SMALL)
    with Client(small_server.url, small_server.key_for("another")) as another:
        assert another.delete_many(metadata={"run": 7}) == []
    assert client.delete_many(metadata={"run": 7, "done": True}) == [sandbox.id for sandbox in ours]
    assert [info.id for info in client.list()] == [other.id]


def test_a_repeated_batch_is_the_same_batch(small_server, client):
    body, key = (
        {"template": "base", "memory_mb": 128, "count": 4},
        {"Idempotency-Key": "batch", "Prefer": "wait=200"},
    )
    first, second = (
        small_server.http.post("/v1/sandboxes:batch_create", json=body, headers=key).json() for _ in range(2)
    )
    assert first == second
    assert sorted(item["status"] for item in first["data"]) == ["failed", "ready", "ready", "ready"]


def test_a_batch_or_a_fork_that_does_not_fit_leaves_nothing(client):
    parent = client.create(**SMALL)
    with pytest.raises(CapacityUnavailable, match="the host is full"):
        parent.fork(3)
    assert [(info.id, info.state) for info in client.list()] == [(parent.id, "running")]
    with pytest.raises(CapacityUnavailable, match="the host is full"):
        client.create_many(3, **SMALL)
    eventually(lambda: len(client.list()) == 1, "the batch to go")
    assert len(parent.fork(2)) == 2


def test_a_suspended_sandbox_takes_no_room_and_needs_some_to_wake(client):
    sleeper = client.create(**SMALL)
    sleeper.suspend()
    others = client.create_many(3, **SMALL)
    with pytest.raises(CapacityUnavailable):
        sleeper.wake()
    assert sleeper.info().state == "suspended"
    others[0].delete()
    sleeper.wake()


def test_queued_creates_each_get_their_turn(small_server, client):
    async def work(sandbox):
        async with await sandbox.wait_ready():
            return (await sandbox.run("hostname")).stdout

    async def run_all():
        async with AsyncClient(small_server.url, small_server.api_key) as asynchronous:
            batch = await asynchronous.create_many(8, wait=False, queue_timeout="10m", **SMALL)
            return await asyncio.gather(*map(work, batch))

    assert len(set(asyncio.run(run_all()))) == 8


def test_the_queue_is_in_order_and_can_be_left(client):
    running = client.create_many(3, **SMALL)
    with pytest.raises(CapacityUnavailable, match="no room within queue_timeout: the host is full"):
        client.create(queue_timeout=0.5, **SMALL)
    waiting = []
    for _ in range(4):
        waiting += client.create_many(1, wait=False, queue_timeout="10m", **SMALL)
    for left in (waiting.pop(2), waiting.pop(0)):
        left.delete()
        with pytest.raises(CapacityUnavailable, match="deleted while it waited"):
            left.wait_ready()
    running[0].delete()
    waiting[0].wait_ready()
    assert waiting[1].info().state == "creating"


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
        writer.wake()
    writer.delete()
    filler.delete()
    with client.create(volumes={"/data": "data:ro"}, **SMALL) as reader:
        assert reader.files.read_text("/data/file") == "kept\n"
    client.volumes.delete("data")
