"""What follows a suspension for memory. `tests/worker/test_memory_pressure.py` has the shortage itself."""

import asyncio
import socket
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.api.e2b.addresses import e2b_id
from space.control import fleet as fleet_module
from space.control.activity import ActivityTracker
from space.control.controllers.memory_pressure import MemoryPressureController
from space.control.fleet import OneHost, not_running
from space.guest.protocol import OK, encode_message
from space.model.errors import Conflict
from space.model.idle import ActivitySource, IdleAction, IdlePolicy
from space.model.lifecycle import State
from space.model.nodes import LOCAL
from space.rpc.agent.replies import Activity
from space.rpc.worker.messages import MemoryShortage
from tests.harness.waiting import eventually


def test_an_idle_one_wakes_on_its_next_call_and_a_busy_one_by_itself(server):
    sandbox = server.client.create(memory_mib=256)
    (command := sandbox.spawn("true")).wait()

    def suspend_as(effect):
        sandbox.suspend()
        query = "UPDATE sandboxes SET memory_pressure = $2, review_at = now() WHERE id = $1"
        server.sql(query, sandbox.id, effect)

    suspend_as("suspended_idle")
    assert server.http.get(f"/sandboxes/{e2b_id(sandbox.id)}").json()["state"] == "running"
    for rest in ("", f"/{command.id}/output"):
        look = server.http.get(f"/v1/sandboxes/{sandbox.id}/commands{rest}", params={"passive": True})
        assert (look.status_code, "to free memory" in look.text) == (409, True)
    assert sandbox.info().state == "suspended"
    assert sandbox.run("echo here").stdout == "here\n"

    suspend_as("suspended_busy")
    eventually(lambda: sandbox.info().state == "running", "it to wake")

    sandbox.suspend()
    with pytest.raises(Conflict):
        sandbox.run("true")


@pytest.mark.parametrize("is_for_memory", [True, False])
def test_a_call_that_was_waiting_for_the_machine_wakes_it(monkeypatch, is_for_memory):
    monkeypatch.setattr(fleet_module, "_RECONNECT_AFTER_S", 0)
    sandbox = SimpleNamespace(state=State.SUSPENDED, is_away_for_memory=is_for_memory)
    ours, theirs = socket.socketpair()

    async def connect(_):
        if sandbox.state != State.RUNNING:
            raise not_running("it has no machine")
        return ours

    fleet = OneHost(SimpleNamespace(run=AsyncMock(return_value=sandbox)), MagicMock())
    fleet.nodes[LOCAL] = MagicMock(is_reachable=True, **{"worker.connect": connect})
    fleet.wake_for_call = AsyncMock(side_effect=lambda woken: setattr(woken, "state", State.RUNNING))
    call = partial(fleet.agent("sandbox").kill, "process")
    with ours, theirs:
        theirs.sendall(encode_message(OK))
        if is_for_memory:
            asyncio.run(call())
        else:
            with pytest.raises(Conflict):
                asyncio.run(call())
    assert fleet.wake_for_call.await_count == is_for_memory


def test_the_idle_time_of_a_suspended_one_counts_from_its_last_background_work():
    started = datetime.now(UTC)
    stored = dict.fromkeys(ActivitySource, started - timedelta(minutes=9))
    policy = IdlePolicy.after(600, IdleAction.DELETE)
    sandbox = MagicMock(id="sandbox", state=State.RUNNING, active_at=stored, effective_idle_policy=policy)
    fleet, tracker = MagicMock(), ActivityTracker(is_shared=False)
    fleet.agent().activity = AsyncMock(return_value=Activity(type="activity", idle_s=None, quiet_s=30))
    controller = MemoryPressureController(None, fleet, tracker, None, None, None)

    candidate = asyncio.run(controller._examine(sandbox, MemoryShortage(1, True, {"sandbox": 50}, [])))

    active_at = tracker.latest("sandbox", stored)
    assert candidate.is_idle
    assert candidate.used_at == active_at[ActivitySource.ACCESS]
    assert policy.next(State.SUSPENDED, active_at, started)[0] >= started + timedelta(seconds=570)
