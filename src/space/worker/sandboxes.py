"""The machines that belong to sandboxes. Every call is safe to repeat."""

import asyncio
import errno
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from space.linux import files
from space.model.errors import CapacityUnavailable, Conflict, GuestError, ServiceUnavailable, SpaceError
from space.model.ids import hostname_of
from space.rpc.messages import MachineSpec, StartPath, Status
from space.tasks import Tasks
from space.worker import liveness, network
from space.worker.bases import Bases
from space.worker.machine import RECORD_NAME, Machine
from space.worker.machines import Machines
from space.worker.pools import Pools

_REMEMBERED_REMOVALS = 10_000

logger = logging.getLogger(__name__)


class Sandboxes:
    def __init__(
        self,
        adopted: list[Machine],
        machines: Machines,
        bases: Bases,
        pools: Pools,
        tasks: Tasks,
        silence_s: int,
    ) -> None:
        self.watchers: set[Callable[[Status], None]] = set()
        self._machines = machines
        self._bases = bases
        self._pools = pools
        self._tasks = tasks
        self._silence_s = silence_s
        self._by_id: dict[str, Machine] = {}
        self._usable: dict[str, asyncio.Event] = {}
        self._removed_at: dict[str, int] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        for machine in adopted:
            if machine.record.sandbox_id:
                self._keep(machine.record.sandbox_id, machine)

    def statuses(self) -> list[Status]:
        return [_status(sandbox_id, machine) for sandbox_id, machine in self._by_id.items()]

    def machines(self) -> list[Machine]:
        return list(self._by_id.values())

    async def evict(self, machine: Machine, why: str) -> None:
        """Ends it and removes its files. Its record stays, so that its owner learns why."""
        machine.request_stop(why)
        await machine.wait_ended()
        async with self._locks.setdefault(machine.record.sandbox_id or "", asyncio.Lock()):
            for path in set(machine.directory.glob("*")) - {machine.directory / RECORD_NAME}:
                await asyncio.to_thread(files.remove, path)

    async def start(self, sandbox_id: str, generation: int, spec: MachineSpec) -> StartPath:
        async with self._in_turn(sandbox_id, generation):
            if not (machine := self._by_id.get(sandbox_id)):
                machine = await self._obtain(spec, hostname_of(sandbox_id))
                machine.record.sandbox_id = sandbox_id
                self._keep(sandbox_id, machine)
            machine.record.generation = generation
            machine.save_record()
            return machine.record.start_path

    async def remove(self, sandbox_id: str, generation: int) -> None:
        async with self._in_turn(sandbox_id, generation):
            if machine := self._by_id.get(sandbox_id):
                await self._machines.destroy(machine)
                del self._by_id[sandbox_id], self._usable[sandbox_id]
            self._removed_at[sandbox_id] = generation
            if len(self._removed_at) > _REMEMBERED_REMOVALS:
                del self._removed_at[next(iter(self._removed_at))]

    async def connect(self, sandbox_id: str) -> socket.socket:
        if not (machine := self._by_id.get(sandbox_id)):
            raise _not_running("it has no machine")
        await self._usable[sandbox_id].wait()
        try:
            if not machine.record.ended:
                return await machine.connect()
        except GuestError:
            if not machine.record.ended:
                raise
        raise _not_running(machine.record.ended)

    def listen(self, sandbox_id: str) -> list[socket.socket]:
        if not (machine := self._by_id.get(sandbox_id)) or machine.record.ended:
            raise _not_running("it has no machine")
        try:
            return network.listen(machine.slot.network)
        except OSError as error:
            if (
                error.errno == errno.EADDRINUSE
            ):  # They are on their way to the gateway, or it is still ending.
                raise ServiceUnavailable("the sandbox's listeners are in use") from None
            raise

    @asynccontextmanager
    async def _in_turn(self, sandbox_id: str, generation: int) -> AsyncIterator[None]:
        """One call at a time, and none from a controller that another has since replaced."""
        async with self._locks.setdefault(sandbox_id, asyncio.Lock()):
            machine = self._by_id.get(sandbox_id)
            if generation < (machine.record.generation if machine else self._removed_at.get(sandbox_id, 0)):
                raise Conflict("a later operation on the sandbox has overtaken this one")
            yield

    async def _obtain(self, spec: MachineSpec, hostname: str) -> Machine:
        try:
            machine = self._pools.claim(spec) or await self._bases.start(spec, hostname)
        except CapacityUnavailable:
            machine = await self._pools.start_in_their_room(spec, hostname)
        if not machine.record.has_identity:
            machine.record.start_path = StartPath.POOL
        return machine

    def _keep(self, sandbox_id: str, machine: Machine) -> None:
        self._by_id[sandbox_id] = machine
        usable = self._usable[sandbox_id] = asyncio.Event()
        self._tasks.start(self._attend(sandbox_id, machine, usable), f"sandbox {sandbox_id}")

    async def _attend(self, sandbox_id: str, machine: Machine, usable: asyncio.Event) -> None:
        try:
            # After the claim has been answered, which keeps it fast, but before the first command.
            if not machine.record.has_identity and not machine.record.ended:
                await machine.unless_ended(machine.agent.resume(hostname_of(sandbox_id)))
                machine.record.has_identity = True
                machine.save_record()
        except (SpaceError, OSError) as error:
            machine.request_stop(f"the sandbox could not be given its identity: {error}")
        usable.set()
        with suppress(GuestError):
            await machine.unless_ended(liveness.watch(machine, self._silence_s))
        await machine.wait_ended()
        for watcher in self.watchers:
            watcher(_status(sandbox_id, machine))
        # In turn, or the record could reappear in a directory that is being removed.
        async with self._locks.setdefault(sandbox_id, asyncio.Lock()):
            if sandbox_id in self._by_id:
                logger.warning("sandbox %s has ended: %s", sandbox_id, machine.record.ended)
                machine.save_record()


def _status(sandbox_id: str, machine: Machine) -> Status:
    return Status(sandbox_id, machine.record.generation, machine.record.ended)


def _not_running(why: str) -> Conflict:
    return Conflict(f"the sandbox is not running: {why}", reason="sandbox_not_running")
