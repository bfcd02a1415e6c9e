"""Creates, adopts and destroys the host's machines, and accounts for their memory and uids."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from space.linux import files
from space.linux.cgroups import CgroupLimits
from space.linux.netns import NetworkNamespace
from space.model.limits import MIB
from space.rpc.worker.messages import MachineSpec
from space.tasks import Tasks
from space.worker.machines import network, pod_slots
from space.worker.machines.console import Console
from space.worker.machines.machine import CLAIM_NAME, RECORD_NAME, Machine, MachineRecord
from space.worker.machines.memory_guard import MARGIN_BYTES, MemoryGuard
from space.worker.machines.slot import Slot
from space.worker.node.capacity import BOOT_MIB, Capacity
from space.worker.node.lease import NodeLease
from space.worker.node.reservations import Reservation
from space.worker.runtimes.interface import Runtime

# For the runtime's own threads, which serve the guest's disk and network.
_EXTRA_CPUS = 0.5

logger = logging.getLogger(__name__)


class MachineManager:
    def __init__(
        self, directory: Path, reservation: Reservation, capacity: Capacity, lease: NodeLease, tasks: Tasks
    ) -> None:
        self.lease = lease
        self.on_capacity_freed: Callable[[], None] = lambda: None
        self._directory = directory
        self._reservation = reservation
        self._capacity = capacity
        self._tasks = tasks
        self._uids: set[int] = set()
        self._memory_guard = MemoryGuard()

    @asynccontextmanager
    async def starting(
        self,
        spec: MachineSpec,
        runtime: Runtime,
        *,
        check_capacity: bool = True,
        expected_mib: int = BOOT_MIB,
        is_wake: bool = False,
    ) -> AsyncIterator[Machine]:
        """Yields a machine with an empty slot. If the block fails, the machine is destroyed."""
        required_mib = runtime.memory_mib(spec.shape)
        pod = await asyncio.to_thread(pod_slots.find, pod_ref) if (pod_ref := pod_slots.current()) else None
        await self._capacity.make_disk_room()
        self.lease.require_valid()
        if check_capacity:
            self._capacity.check(spec.shape, required_mib, expected_mib, is_wake=is_wake)
        uid = next(uid for uid in self._reservation.uids if uid not in self._uids)
        directory = self._directory / secrets.token_hex(8)
        with ExitStack() as undo:
            directory.mkdir()
            undo.callback(files.remove, directory)
            namespace = NetworkNamespace.create()
            undo.callback(namespace.close)
            record = MachineRecord(
                1,
                spec,
                uid,
                required_mib,
                pod=pod,
                has_overlay=runtime.has_overlay,
                stalls=runtime.overruns_memory,
            )
            machine = self._supervise(directory, record, namespace)
            undo.pop_all()
        try:
            limits = CgroupLimits(
                required_mib * MIB, spec.shape.vcpu + _EXTRA_CPUS, runtime.max_host_pids(spec.shape)
            )
            with self._capacity.starting(min(expected_mib, required_mib)):
                await asyncio.to_thread(_prepare_slot, machine.slot, limits, runtime)
                yield machine
        except BaseException:
            await self.destroy(machine)
            raise

    async def destroy(self, machine: Machine, reason: str = "the sandbox was deleted") -> None:
        machine.request_stop(reason)
        await machine.wait_ended()
        # The record goes first: files with none are collected after a crash.
        for name in (CLAIM_NAME, RECORD_NAME):
            (machine.directory / name).unlink(missing_ok=True)
        await asyncio.to_thread(files.remove, machine.directory)

    def adopt(self) -> list[Machine]:
        """Returns the sandboxes' machines that an earlier worker left, and removes all others."""
        adopted = [machine for directory in self._directory.iterdir() if (machine := self._adopt(directory))]
        running = {machine.directory.name for machine in adopted if not machine.record.ended}
        for cgroup in (*self._reservation.cgroup.children(), *self.lease.cgroups()):
            if cgroup.name not in running:
                cgroup.destroy()
                self.lease.remove(cgroup)
        for directory in set(self._directory.iterdir()) - {machine.directory for machine in adopted}:
            files.remove(directory)
        return adopted

    def _adopt(self, directory: Path) -> Machine | None:
        if not (record := _read_record(directory / RECORD_NAME) or _read_record(directory / CLAIM_NAME)):
            return None
        if not record.ended and record.process:
            try:
                namespace = NetworkNamespace.of_process(record.process.pid)
            except OSError:
                pass
            else:
                if record.process.is_alive():  # Asked after opening, so the namespace is that process's.
                    machine = self._supervise(directory, record, namespace)
                    machine.slot.launched.set_result(record.process)
                    return machine
                namespace.close()
        if not record.ended:
            record.ended = "the sandbox's host or server was stopped, and its memory is gone"
            record.was_stopped = True
        return Machine(directory, record, None)

    def _supervise(self, directory: Path, record: MachineRecord, namespace: NetworkNamespace) -> Machine:
        cgroup = (record.pod or self._reservation).cgroup.child(directory.name)
        self.lease.add(cgroup)
        machine = Machine(
            directory, record, Slot(directory, record.uid, cgroup, namespace, Console(directory / "console"))
        )
        self._uids.add(record.uid)
        self._capacity.committed_mib += record.memory_mib

        async def supervise() -> None:
            await machine.supervise(self._memory_guard)
            self.lease.remove(cgroup)
            self._uids.remove(record.uid)
            self._capacity.committed_mib -= record.memory_mib
            self.on_capacity_freed()

        self._tasks.start(supervise(), f"machine {directory.name}")
        return machine


def _read_record(path: Path) -> MachineRecord | None:
    try:
        return files.read_record(path, MachineRecord)
    except files.DamagedRecord as error:
        logger.warning("%s", error)
    except FileNotFoundError:
        pass
    return None


def _prepare_slot(slot: Slot, limits: CgroupLimits, runtime: Runtime) -> None:
    slot.cgroup.create()
    slot.cgroup.limit(limits)
    if runtime.overruns_memory:
        slot.cgroup.stall_at(limits.memory_bytes + MARGIN_BYTES)
    else:
        slot.cgroup.kill_at_limit()
    network.seal(slot.network)
    runtime.make_link(slot)
