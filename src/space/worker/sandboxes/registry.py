"""Which machine each sandbox has, and whose turn it is to act on it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from space.model.errors import Conflict, GuestError, SpaceError
from space.rpc.worker.messages import FencingToken, MachineStatus
from space.tasks import Tasks
from space.telemetry import tracing
from space.worker.machines import pod_slots
from space.worker.machines.machine import Machine
from space.worker.machines.manager import MachineManager
from space.worker.node.environments import Runtimes
from space.worker.sandboxes.sandbox_machine import SandboxMachine, not_running
from space.worker.storage import object_keys
from space.worker.storage.writeback import Writeback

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
        self._by_id: dict[str, SandboxMachine] = {}
        self._generations: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for machine in sorted(adopted, key=lambda machine: -machine.record.generation):
            if (sandbox_id := machine.record.sandbox_id) and sandbox_id not in self._by_id:
                self._keep(sandbox_id, machine)
            else:  # The last worker died between keeping its successor and removing it.
                tasks.start(machines.destroy(machine), "removal")

    def statuses(self) -> list[MachineStatus]:
        return [resident.status for resident in self._by_id.values()]

    def residents(self) -> list[SandboxMachine]:
        return list(self._by_id.values())

    def find(self, sandbox_id: str) -> SandboxMachine | None:
        return self._by_id.get(sandbox_id)

    def get(self, sandbox_id: str) -> SandboxMachine:
        if not (resident := self.find(sandbox_id)):
            raise not_running("it has no machine")
        return resident

    @asynccontextmanager
    async def in_turn(self, turn: FencingToken) -> AsyncIterator[SandboxMachine | None]:
        """One call at a time, and none from a controller that another has since replaced."""
        tracing.note(sandbox_id=turn.sandbox_id)
        async with self._lock(turn.sandbox_id):
            self._machines.fence.require_open()
            resident = self.find(turn.sandbox_id)
            latest = max(
                resident.record.generation if resident else 0, self._generations.get(turn.sandbox_id, 0)
            )
            if turn.generation < latest:
                raise Conflict("a later operation on the sandbox has overtaken this one")
            self._generations.pop(turn.sandbox_id, None)
            self._generations[turn.sandbox_id] = turn.generation
            if len(self._generations) > _REMEMBERED_GENERATIONS:
                del self._generations[next(iter(self._generations))]
            if resident:
                resident.record.generation = turn.generation
            with pod_slots.using(turn.berth), object_keys.using(turn.keys):
                yield resident

    async def install(self, turn: FencingToken, machine: Machine) -> None:
        """Makes it the sandbox's, and only then removes the files of the one before. Needs the turn."""
        with suppress(OSError, GuestError):  # It has ended, which whoever uses it will find.
            machine.slot.expect_gateway()
        record, before = machine.record, self.find(turn.sandbox_id)
        record.sandbox_id, record.generation, record.made_by = (
            turn.sandbox_id,
            turn.generation,
            turn.operation_id,
        )
        try:
            machine.save_record()
            if before and before.machine.disk:  # Before those files go.
                await asyncio.to_thread(machine.claim_disk)
        except OSError:
            await self._machines.destroy(machine)
            raise
        self._keep(turn.sandbox_id, machine)
        if before:
            await self._machines.destroy(before.machine)

    async def stop(self, resident: SandboxMachine, why: str) -> None:
        """Ends a machine that is about to be replaced, and keeps its files. Needs the turn."""
        if not resident.record.ended:
            resident.is_leaving = True
            self._tell(MachineStatus(resident.id, resident.record.generation, None))
            resident.machine.request_stop(why)
            resident.machine.save_record()
        await resident.machine.wait_ended()

    async def clone_disk(self, sandbox_id: str, directory: Path) -> Path:
        """Between two operations. If the worker dies meanwhile, the observer ends the pause."""
        async with self._lock(sandbox_id):
            self._machines.fence.require_open()
            return await self.get(sandbox_id).clone_disk(directory)

    async def remove(self, turn: FencingToken) -> None:
        async with self.in_turn(turn) as resident:
            if resident:
                resident.is_leaving = resident.status.is_paused  # Its connections have been cut already.
                await self._machines.destroy(resident.machine)
                del self._by_id[turn.sandbox_id]

    async def keep_only(self, sandbox_ids: set[str]) -> None:
        """Waits for the calls under way, which may yet give one of the others a machine."""
        for sandbox_id in {*self._by_id, *self._locks} - sandbox_ids:
            if resident := self.find(sandbox_id):
                resident.machine.request_stop("it has been moved or deleted while its node was lost")
            async with self._lock(sandbox_id):
                if resident := self.find(sandbox_id):
                    await self._machines.destroy(resident.machine)
                    del self._by_id[sandbox_id]

    def correct_clocks(self) -> None:
        async def correct(resident: SandboxMachine) -> None:
            with suppress(SpaceError):
                await resident.agent.correct_clock()

        for resident in self._by_id.values():
            if not resident.status.is_paused:
                self._tasks.start(correct(resident), f"clock of {resident.id}")

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    def _tell(self, status: MachineStatus) -> None:
        if resident := self.find(status.sandbox_id):
            resident.agent.abort(
                Conflict(status.ended or "the sandbox was paused, saved or rolled back meanwhile")
            )
        for watcher in self.watchers:
            watcher(status)

    def _keep(self, sandbox_id: str, machine: Machine) -> None:
        resident = SandboxMachine(
            sandbox_id,
            machine,
            self._runtimes,
            self._tasks,
            self._silence_s,
            self._machines.fence,
            self._tell,
        )
        self._by_id[sandbox_id] = resident
        self._tasks.start(self._settle(resident, tracing.carrier()), f"settling {sandbox_id}")
        self._tasks.start(self._attend(resident), f"sandbox {sandbox_id}")
        self._tasks.start(self._writeback.run(resident), f"writeback of {sandbox_id}")

    async def _settle(self, resident: SandboxMachine, cause: dict[str, str]) -> None:
        # After the claim has been answered, which keeps it fast, but before the first command.
        while self._machines.fence.is_closed and not resident.record.ended:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        async with self._lock(resident.id):
            with suppress(Conflict), tracing.resumed(cause | {"sandbox_id": resident.id}):
                await resident.settle()

    async def _attend(self, resident: SandboxMachine) -> None:
        await resident.machine.wait_ended()
        if not resident.is_leaving:
            self._tell(resident.status)
        # In turn, or the record could reappear in a directory that is being removed.
        async with self._lock(resident.id):
            if self.find(resident.id) is resident:
                logger.warning(
                    "sandbox %s has ended: %s",
                    resident.id,
                    resident.record.ended,
                    extra={"sandbox_id": resident.id},
                )
                resident.machine.save_record()
