"""A live resize replaces a sandbox's machine. Here the machines have no runtime."""

import asyncio
import itertools
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.model.errors import CapacityUnavailable, Conflict, HostError
from space.model.shape import Shape
from space.rpc.worker import calls
from space.rpc.worker.messages import FencingToken, MachineSpec
from space.worker.machines.machine import Machine, MachineRecord, RunState
from space.worker.sandboxes.lifecycle import LifecycleSteps
from space.worker.sandboxes.registry import SandboxRegistry

ID = "sbx_1"
TOKEN = FencingToken(ID, 7, "op_1")
SMALL, LARGER = Shape(1, 256, 1024), Shape(1, 512, 1024)


def machine_in(directory, shape, **fields):
    spec = MachineSpec("template", "environment", shape)
    record = MachineRecord(1, spec, 0, shape.memory_mib, sandbox_id=ID, generation=TOKEN.generation, **fields)
    machine = Machine(directory, record, MagicMock())
    machine.save_record = MagicMock()
    return machine


def registry_of(*machines):
    async def destroy(machine):
        machine.request_stop("the sandbox was deleted")
        machine._ended.set_result(None)

    tasks = SimpleNamespace(start=lambda work, name: work.close())
    return SandboxRegistry(list(machines), MagicMock(destroy=destroy), MagicMock(), tasks, 60)


@pytest.mark.parametrize(
    "replaced",
    [{"run_state": RunState.PAUSED}, {"run_state": RunState.PAUSED, "ended": "killed"}, {"ended": "killed"}],
)
def test_the_next_worker_keeps_the_new_machine_and_not_the_one_that_it_replaced(tmp_path, replaced):
    async def adopt():
        old, new = machine_in(tmp_path, SMALL, **replaced), machine_in(tmp_path, LARGER)
        for found in itertools.permutations([old, new]):
            assert registry_of(*found).get(ID).machine is new

    asyncio.run(adopt())


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_call_that_waits_for_the_old_machine_goes_to_the_new_one(tmp_path, is_replaced):
    async def call():
        registry = registry_of(machine_in(tmp_path, SMALL, run_state=RunState.PAUSED))
        waiting = asyncio.ensure_future(registry.connect(ID))
        await asyncio.sleep(0)
        if is_replaced:
            await registry.install(TOKEN, machine_in(tmp_path, LARGER))
            registry.get(ID).connect = AsyncMock(return_value="a connection")
        else:
            await registry.remove(TOKEN)
        return await waiting

    with nullcontext() if is_replaced else pytest.raises(Conflict, match="was deleted"):
        assert asyncio.run(call()) == "a connection"


@pytest.fixture
def resize(tmp_path, monkeypatch):
    """Asks for LARGER on a host whose restores fail. Returns the reply or the error, and the sandbox."""
    monkeypatch.setattr("space.worker.storage.snapshots.seal", MagicMock())

    async def run(present, failure):
        registry = registry_of(machine_in(tmp_path, present))
        sandbox = registry.get(ID)
        sandbox._runtimes.get().can_resize = lambda old, new: new.memory_mib > old.memory_mib
        sandbox.pause, sandbox.resume, sandbox.capture_mib = AsyncMock(), AsyncMock(), MagicMock()
        sandbox.capture = AsyncMock(return_value=None)
        pools = SimpleNamespace(with_eviction=AsyncMock(side_effect=failure))
        cache = SimpleNamespace(scratch=lambda required_mib: nullcontext(tmp_path))
        host = SimpleNamespace(is_stopping=lambda: False)
        steps = LifecycleSteps(registry, pools, MagicMock(), cache, None, None, None, host)
        [reply] = await asyncio.gather(steps.resize(calls.Resize(TOKEN, LARGER)), return_exceptions=True)
        return reply, sandbox

    return lambda present, failure: asyncio.run(run(present, failure))


def test_without_room_for_a_copy_it_runs_on_and_the_reply_says_why(resize):
    reply, sandbox = resize(SMALL, CapacityUnavailable("the host is full"))
    assert reply == "there is no room for a second copy of the sandbox: the host is full"
    sandbox.resume.assert_awaited_once()


def test_after_a_failed_restore_it_runs_on(resize):
    reply, sandbox = resize(SMALL, failure := HostError("the runtime ended"))
    assert reply is failure
    sandbox.resume.assert_awaited_once()


def test_a_resize_whose_reply_was_lost_can_be_asked_for_again(resize):
    reply, sandbox = resize(LARGER, HostError("the runtime ended"))
    assert (reply, sandbox.can_resize(LARGER)) == (None, True)
    sandbox.pause.assert_not_awaited()
