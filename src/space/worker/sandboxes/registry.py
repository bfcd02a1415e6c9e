"""Tracks each sandbox's machine, and lets one call at a time act on it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from space.model.errors import Conflict, GuestError, SpaceError
from space.rpc.worker.messages import FencingToken, MachineStatus
from space.tasks import Tasks
from space.telemetry import tracing
from space.worker.machines import pod_slots
from space.worker.machines.machine import Machine, RunState
from space.worker.node.environments import Runtimes
from space.worker.node.machine_manager import MachineManager
from space.worker.sandboxes.idle_throttle import Crowd
from space.worker.sandboxes.sandbox_machine import SandboxMachine, not_running
from space.worker.sandboxes.writeback import Writeback
from space.worker.storage import object_keys

_REMEMBERED_GENERATIONS = 10_000

logger = logging.getLogger(__name__)


class SandboxRegistry:
    def __init__(
        self,
        adopted: list[Machine],
        machines: MachineManager,
        runtimes: Runtimes,
        tasks: Tasks,
        silence_s: int,
    ) -> None:
        self.watchers: set[Callable[[MachineStatus], None]] = set()
        self._machines = machines
        self._runtimes = runtimes
        self._tasks = tasks
        self._silence_s = silence_s
        self._writeback = Writeback()
        self._crowd = Crowd()
        self._by_id: dict[str, SandboxMachine] = {}
        self._generations: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for machine in sorted(adopted, key=_recency, reverse=True):
            if (sandbox_id := machine.record.sandbox_id) and sandbox_id not in self._by_id:
                self._register(sandbox_id, machine)
            else:  # The last worker died after it installed this machine's successor.
                tasks.start(machines.destroy(machine), "removal")

    def __iter__(self) -> Iterator[SandboxMachine]:
        return iter(list(self._by_id.values()))

    def find(self, sandbox_id: str) -> SandboxMachine | None:
        return self._by_id.get(sandbox_id)

    def get(self, sandbox_id: str) -> SandboxMachine:
        if not (sandbox := self.find(sandbox_id)):
            raise not_running("it has no machine")
        return sandbox

    async def connect(self, sandbox_id: str) -> socket.socket:
        """A call that was waiting for a machine that a resize has replaced goes to the new one."""
        sandbox = self.get(sandbox_id)
        try:
            return await sandbox.connect()
        except Conflict:
            if not (successor := self.find(sandbox_id)) or successor is sandbox:
                raise
        return await successor.connect()

    @asynccontextmanager
    async def locked(self, token: FencingToken) -> AsyncIterator[SandboxMachine | None]:
        """Holds the sandbox's lock. Refuses a token from a controller that another has since replaced."""
        tracing.add_ids(sandbox_id=token.sandbox_id)
        async with self._lock(token.sandbox_id):
            self._machines.lease.require_valid()
            sandbox = self.find(token.sandbox_id)
            latest = max(
                sandbox.record.generation if sandbox else 0, self._generations.get(token.sandbox_id, 0)
            )
            if token.generation < latest:
                raise Conflict("a later operation on the sandbox has overtaken this one")
            self._generations.pop(token.sandbox_id, None)
            self._generations[token.sandbox_id] = token.generation
            if len(self._generations) > _REMEMBERED_GENERATIONS:
                del self._generations[next(iter(self._generations))]
            if sandbox:
                sandbox.record.generation = token.generation
            with pod_slots.using(token.pod_ref), object_keys.using(token.keys):
                yield sandbox

    async def install(self, token: FencingToken, machine: Machine) -> None:
        """Gives the sandbox this machine, and only then removes the previous one's files. Needs the lock."""
        with suppress(OSError, GuestError):  # It has ended, which whoever uses it will find.
            machine.slot.expect_gateway()
        record, previous = machine.record, self.find(token.sandbox_id)
        record.sandbox_id = token.sandbox_id
        record.generation = token.generation
        record.made_by = token.operation_id
        try:
            machine.save_record()
            if previous and previous.machine.disk:  # Before those files go.
                await asyncio.to_thread(machine.persist_record)
        except OSError:
            await self._machines.destroy(machine)
            raise
        self._register(token.sandbox_id, machine)
        if previous:
            previous.is_end_silent = True
            await self._machines.destroy(previous.machine)

    async def stop(self, sandbox: SandboxMachine, reason: str) -> None:
        """Ends a machine that is about to be replaced, and keeps its files. Needs the lock."""
        if not sandbox.record.ended:
            sandbox.is_end_silent = True
            self._notify(MachineStatus(sandbox.id, sandbox.record.generation, None))
            sandbox.machine.request_stop(reason)
            sandbox.machine.save_record()
        await sandbox.machine.wait_ended()

    async def clone_disk(self, sandbox_id: str, directory: Path) -> Path:
        """Clones between two operations. If the worker dies meanwhile, the observer ends the pause."""
        async with self._lock(sandbox_id):
            self._machines.lease.require_valid()
            return await self.get(sandbox_id).clone_disk(directory)

    async def remove(self, token: FencingToken) -> None:
        async with self.locked(token) as sandbox:
            if sandbox:
                sandbox.is_end_silent = sandbox.status.is_paused  # Its connections have been cut already.
                await self._machines.destroy(sandbox.machine)
                del self._by_id[token.sandbox_id]

    async def keep_only(self, sandbox_ids: set[str]) -> None:
        """Removes every other sandbox. It waits for calls under way, which may yet start a machine."""
        for sandbox_id in {*self._by_id, *self._locks} - sandbox_ids:
            if sandbox := self.find(sandbox_id):
                sandbox.machine.request_stop("it has been moved or deleted while its node was lost")
            async with self._lock(sandbox_id):
                if sandbox := self.find(sandbox_id):
                    await self._machines.destroy(sandbox.machine)
                    del self._by_id[sandbox_id]

    def correct_clocks(self) -> None:
        async def correct(sandbox: SandboxMachine) -> None:
            with suppress(SpaceError):
                await sandbox.agent.correct_clock()

        for sandbox in self._by_id.values():
            if not sandbox.status.is_paused:
                self._tasks.start(correct(sandbox), f"clock of {sandbox.id}")

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    def _notify(self, status: MachineStatus) -> None:
        sandbox = self.find(status.sandbox_id)
        if sandbox and status.waits_for_memory:
            sandbox.agent.note_frozen()
        elif sandbox:
            sandbox.agent.abort(
                Conflict(status.ended or "the sandbox was paused, saved or rolled back meanwhile")
            )
        for watcher in self.watchers:
            watcher(status)

    def _register(self, sandbox_id: str, machine: Machine) -> None:
        sandbox = SandboxMachine(
            sandbox_id,
            machine,
            self._runtimes,
            self._tasks,
            self._silence_s,
            self._machines.lease,
            self._notify,
            self._crowd,
        )
        self._by_id[sandbox_id] = sandbox
        self._tasks.start(self._initialize(sandbox, tracing.carrier()), f"initializing {sandbox_id}")
        self._tasks.start(self._report_end(sandbox), f"sandbox {sandbox_id}")
        self._tasks.start(self._writeback.run(sandbox), f"writeback of {sandbox_id}")

    async def _initialize(self, sandbox: SandboxMachine, trace: dict[str, str]) -> None:
        # After the claim has been answered, which keeps it fast, but before the first command.
        while self._machines.lease.is_expired and not sandbox.record.ended:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        async with self._lock(sandbox.id):
            with suppress(Conflict), tracing.resumed(trace | {"sandbox_id": sandbox.id}):
                await sandbox.initialize()

    async def _report_end(self, sandbox: SandboxMachine) -> None:
        await sandbox.machine.wait_ended()
        if not sandbox.is_end_silent:
            self._notify(sandbox.status)
        # Under the lock, or the record could reappear in a directory that is being removed.
        async with self._lock(sandbox.id):
            if self.find(sandbox.id) is sandbox:
                logger.warning(
                    "sandbox %s has ended: %s",
                    sandbox.id,
                    sandbox.record.ended,
                    extra={"sandbox_id": sandbox.id},
                )
                sandbox.machine.save_record()


def _recency(machine: Machine) -> tuple[int, bool, bool]:
    """A machine has the generation of the one that it replaced, which by then was paused or had ended."""
    record = machine.record
    return record.generation, not record.ended, record.run_state is not RunState.PAUSED
