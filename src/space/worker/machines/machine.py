"""One guest, from its runtime's start to its end."""

import asyncio
import logging
import os
import socket
import subprocess
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, with_config

from space.guest.protocol import GUEST_ADDRESS, PORT
from space.guest.waiting import wait_readable
from space.linux import files
from space.linux.processes import ProcessId
from space.model.errors import GuestError
from space.model.limits import MIB
from space.rpc.agent.client import AgentClient
from space.rpc.worker.messages import DiskSource, MachineSpec, StartPath
from space.worker.machines import network
from space.worker.machines.memory_guard import MemoryGuard
from space.worker.machines.pod_slots import PodSlot
from space.worker.machines.slot import Slot
from space.worker.storage import overlay

T = TypeVar("T")

RECORD_NAME = "machine.json"
CLAIM_NAME = "claim.json"
_CONNECT_TIMEOUT_S = 30
_OUT_OF_MEMORY = "the sandbox exceeded its memory limit on the host"

logger = logging.getLogger(__name__)


class RunState(StrEnum):
    RUNNING = "running"
    CHANGING = "changing"
    """It is being paused or resumed, or a worker died doing so."""
    PAUSED = "paused"


@with_config(serialize_by_alias=True)
@dataclass
class MachineRecord:
    """What the next worker needs to adopt the machine. Its stored form must not change."""

    version: Literal[1]
    spec: MachineSpec
    uid: int
    memory_mib: int
    process: ProcessId | None = None
    sandbox_id: str | None = None
    generation: int = 0
    start_path: StartPath = StartPath.RESTORE
    has_identity: bool = False
    ended: str | None = None
    was_stopped: bool = False
    run_state: Annotated[RunState, Field(alias="motion")] = RunState.RUNNING
    is_frozen: bool = False
    """Whether the agent has made the paused guest ready to be saved."""
    made_by: str = ""
    """The operation that restored it, or started it from a disk."""
    disk_source: DiskSource | None = None
    pod: PodSlot | None = None
    has_overlay: bool = False
    stalls: bool = False
    """Whether it waits at its memory limit; see `space.worker.machines.memory_guard`."""
    paused_because: str | None = None
    """Set if the worker paused it on its own initiative."""
    files_only_reason: str | None = None
    """Why the frozen guest's processes cannot be saved, by its agent."""


class Machine:
    def __init__(self, directory: Path, record: MachineRecord, slot: Slot | None) -> None:
        """A machine that has ended has no slot; only its files remain."""
        self.directory = directory
        self.record = record
        self.agent = AgentClient(self._connect_for_call)
        self.on_call: Callable[[], None] = lambda: None
        self.is_awake = asyncio.Event()
        """Clear while no process of the guest's runs, so that its memory and files need few checks."""
        self.is_awake.set()
        self._slot = slot
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stop_requested = asyncio.Event()
        if not slot:
            self._ended.set_result(None)

    @property
    def slot(self) -> Slot:
        if not self._slot:
            raise GuestError(self.record.ended or "the sandbox has ended")
        return self._slot

    @property
    def origin(self) -> Path:
        """The directory of links to the snapshot that the machine was restored from."""
        return self.directory / "origin"

    @property
    def disk(self) -> Path | None:
        # By the record, since a runtime that has been taken over could name its files as it liked.
        path = self.directory / (overlay.DISK if self.record.has_overlay else "disk")
        return path if path.is_file() else None

    def size_mib(self) -> int:
        """Returns the size of the machine's own files on the host."""
        with suppress(FileNotFoundError):  # It is being deleted.
            own = (path for path in self.directory.rglob("*") if path.parent != self.origin)
            return sum(path.lstat().st_blocks for path in own) * 512 // MIB
        return 0

    def save_record(self) -> None:
        # Not synced: it describes a process, which a crash of the host would end too.
        files.write_record(self.directory / RECORD_NAME, self.record, durable=False)

    def persist_record(self) -> None:
        """Writes a copy of the record that survives a crash, so that the disk is not collected. It blocks."""
        if self.disk and not (self.directory / CLAIM_NAME).exists():
            files.write_record(self.directory / CLAIM_NAME, self.record)

    async def connect(self, timeout_s: float = _CONNECT_TIMEOUT_S) -> socket.socket:
        """Connects to the agent, which may still be starting."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self.unless_ended(self._dial())
        except TimeoutError:
            raise GuestError(f"the sandbox's agent did not answer within {timeout_s:g} s") from None

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T:
        """Returns the result of `work`, or raises a GuestError with the reason once the machine ends."""
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise GuestError(self.record.ended or "the sandbox has ended")
            return task.result()
        finally:
            task.cancel()

    def request_stop(self, reason: str) -> None:
        self.record.ended = self.record.ended or reason
        self._stop_requested.set()

    async def wait_ended(self) -> None:
        await asyncio.shield(self._ended)

    async def supervise(self, memory_guard: MemoryGuard) -> None:
        """Returns once the runtime has ended and everything but the machine's files is freed."""
        slot = self.slot
        async with asyncio.TaskGroup() as tasks:
            watchers = [
                tasks.create_task(slot.console.follow()),
                tasks.create_task(self._watch_process()),
                tasks.create_task(self._watch_memory()),
                tasks.create_task(self._watch_pod()),
                tasks.create_task(self._guard_memory(memory_guard)),
            ]
            await self._stop_requested.wait()
            for watcher in watchers:
                watcher.cancel()
        self._slot = None
        try:
            await asyncio.to_thread(_release_slot, slot)
        finally:
            self._ended.set_result(None)

    async def _watch_process(self) -> None:
        slot = self.slot
        self.record.process = await asyncio.shield(slot.launched)
        await _wait_exit(self.record.process)
        if self.record.pod and not self.record.pod.shim.is_alive():
            return
        fallback = "the sandbox's runtime process ended unexpectedly"
        if not self.record.ended:
            code = slot.child.poll() if slot.child else "unknown"
            if self.record.sandbox_id:  # Never its console, where it may have printed its owner's secrets.
                logger.warning("the runtime of sandbox %s ended with code %s", self.record.sandbox_id, code)
            else:
                fallback += "; the worker's log has its last output"
                name, output = self.directory.name, slot.console.last_lines()
                logger.warning("machine %s ended with code %s; its console: %s", name, code, output)
        if slot.cgroup.ran_out_of_memory():
            self.request_stop(_OUT_OF_MEMORY)
        self.request_stop(slot.console.explain() or fallback)

    async def _watch_pod(self) -> None:
        if self.record.pod:
            await _wait_exit(self.record.pod.shim)
            self.record.was_stopped = not self.record.ended
            self.request_stop("its Pod ended before it could be suspended, and its memory is gone")

    async def _watch_memory(self) -> None:
        """The host may kill just one of a runtime's processes, and the rest would wait for it for ever."""
        while not self.slot.cgroup.ran_out_of_memory():
            await self.is_awake.wait()
            await asyncio.sleep(1)
        self.request_stop(_OUT_OF_MEMORY)

    async def _guard_memory(self, guard: MemoryGuard) -> None:
        if self.record.stalls:
            await asyncio.shield(self.slot.launched)
            await guard.watch(self.slot.cgroup, self.record.memory_mib * MIB, self.is_awake)
            self.request_stop(_OUT_OF_MEMORY)

    async def _connect_for_call(self) -> socket.socket:
        self.on_call()
        return await self.connect()

    async def _dial(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        timeout_s = 1.0
        while True:
            attempt = network.new_socket(self.slot.network)
            try:
                # A new socket each time: the kernel's own retries back off for longer than a boot takes.
                async with asyncio.timeout(timeout_s):
                    await loop.sock_connect(attempt, (GUEST_ADDRESS, PORT))
                return attempt
            except TimeoutError:
                attempt.close()
                timeout_s *= 1.2
            except OSError:
                attempt.close()
                await asyncio.sleep(0.02)
            except BaseException:
                attempt.close()
                raise


async def _wait_exit(process: ProcessId) -> None:
    if (pidfd := process.open()) is not None:
        try:
            await wait_readable(pidfd)
        finally:
            os.close(pidfd)


def _release_slot(slot: Slot) -> None:
    try:
        if slot.child:
            slot.child.kill()  # It may not have joined the cgroup yet.
            while slot.child.returncode is None:
                slot.cgroup.kill()  # The lease watchdog may have frozen it again.
                with suppress(subprocess.TimeoutExpired):
                    slot.child.wait(1)
        slot.cgroup.destroy()
    finally:
        for listener in slot.listeners:
            listener.close()
        slot.network.close()
        if slot.guest_network:
            slot.guest_network.close()
        slot.console.close()
