import asyncio

import pytest

from space import CapacityUnavailable, Conflict, FailedPrecondition, InvalidRequest
from space.api.e2b.addresses import e2b_id
from space.model.ids import IdKind
from space.rpc.worker import calls
from tests.harness.http import refusal


def test_a_full_host_refuses_for_now_and_pools_give_way(own_server):
    own_server.configure(memory_capacity_mib=1800, memory_overcommit=1, pool_size=2, queue_timeout_s=0)
    own_server.up()
    own_server.wait_pools_full()
    first, second = own_server.client.create(), own_server.client.create(memory_mib=514)

    def create():
        headers = {"Idempotency-Key": "again", "Prefer": "wait=200"}
        return own_server.http.post("/v1/sandboxes", json={"template": "base"}, headers=headers)

    full = create()
    assert refusal(full)[:2] == (503, "capacity_unavailable")
    assert (full.json()["retryable"], full.headers["retry-after"]) == (True, "2")
    assert [info.id for info in own_server.client.list()] == [second.id, first.id]
    with pytest.raises(FailedPrecondition, match="this host has 1800"):
        own_server.client.create(memory_mib=4096)
    first.delete()
    third = create().json()
    assert third["status"] == "ready"

    second.suspend()
    own_server.client.create()
    with pytest.raises(CapacityUnavailable, match="the host is full"):
        second.wake()
    resume = own_server.http.post(f"/sandboxes/{e2b_id(second.id)}/connect", json={"timeout": 600})
    assert (resume.status_code, second.info().state) == (429, "suspended")
    [forked] = own_server.http.post(f"/sandboxes/{e2b_id(third['sandbox_id'])}/fork", json={}).json()
    for message in (resume.json()["message"], forked["error"]["message"]):
        assert "maximum number of concurrent" in message


def test_a_full_disk_is_refused_too(own_server):
    own_server.configure(disk_reserve_mib=2**40)
    own_server.up()
    with pytest.raises(CapacityUnavailable, match="disk"):
        own_server.client.create(queue_timeout=0)


def test_the_worker_refuses_a_stale_controller_and_a_bad_id(server):
    sandbox = server.client.create()
    with pytest.raises(Conflict, match="overtaken"):
        asyncio.run(server.worker.call(calls.RemoveSandbox(sandbox.id, 0)))
    with pytest.raises(InvalidRequest):
        asyncio.run(server.worker.call(calls.RemoveSandbox(f"../{IdKind.SANDBOX.new()}", 1)))
    assert sandbox.run("true").exit_code == 0
