"""What follows a suspension for memory. `tests/worker/test_memory_pressure.py` has the shortage itself."""

import asyncio
import socket
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.api.e2b.addresses import e2b_id
from space.control import fleet as fleet_module
from space.control.fleet import OneHost, not_running
from space.guest.protocol import OK, encode_message
from space.model.errors import Conflict
from space.model.lifecycle import State
from space.model.nodes import LOCAL
from tests.harness.waiting import eventually


def test_an_idle_one_wakes_on_its_next_call_and_a_busy_one_by_itself(server):
    sandbox = server.client.create(memory_mib=256)

    def suspend_as(effect):
        sandbox.suspend()
        query = "UPDATE sandboxes SET memory_pressure = $2, review_at = now() WHERE id = $1"
        server.sql(query, sandbox.id, effect)

    suspend_as("suspended_idle")
    assert server.http.get(f"/sandboxes/{e2b_id(sandbox.id)}").json()["state"] == "running"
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
