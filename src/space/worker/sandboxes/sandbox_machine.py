"""A machine that belongs to a sandbox: pausing it, and reaching it."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from space.linux import files
from space.model.errors import (
    Conflict,
    FailedPrecondition,
    GuestError,
    HostError,
    ServiceUnavailable,
    SpaceError,
)
from space.model.ids import hostname_of
from space.model.shape import Shape
from space.rpc.agent.client import PAUSED, AgentClient
from space.rpc.worker.messages import MachineStatus
from space.tasks import Tasks
from space.worker.machines import network
from space.worker.machines.machine import Machine, RunState
from space.worker.node.environments import Runtimes
from space.worker.node.lease import NodeLease
from space.worker.runtimes.interface import Runtime
from space.worker.sandboxes import liveness
from space.worker.sandboxes.idle_throttle import Crowd, IdleThrottle, RestlessRuntime

_CONTROL_TIMEOUT_S = 120
# A fork or a checkpoint pauses it for a moment, which a caller should not notice.
_RESUME_TIMEOUT_S = 30

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class SandboxMachine:
    """The caller of `initialize`, `pause`, `resume`, or a capture or clone holds the sandbox's lock."""

    id: str
    machine: Machine
    _runtimes: Runtimes
    _tasks: Tasks
    _silence_s: int
    _lease: NodeLease
    _notify: Callable[[MachineStatus], None]
    _crowd: Crowd = field(default_factory=Crowd)

    def __post_init__(self) -> None:
        self.record = self.machine.record
        self.agent = AgentClient(self.connect)
        """For long calls that do not hold the lock. They are cut when the control plane's are."""
        self.is_end_silent = False
        """Whether watchers should not be told of this machine's end."""
        self.waits_for_memory = False
        """Whether the pressure guard has frozen it."""
        self.is_capturing = False
        self._is_connectable = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._throttle = IdleThrottle(self._find_restless_runtime, self._crowd, self.machine.is_awake)
        self.machine.on_call = self._throttle.release
        self._forced_pause: asyncio.Task[None] | None = None

    @property
    def status(self) -> MachineStatus:
        record = self.record
        has_disk = bool(record.ended and self.machine.disk)
        return MachineStatus(
            self.id,
            record.generation,
            record.ended,
            record.run_state is RunState.PAUSED,
            record.was_stopped,
            has_disk,
            record.paused_because,
        )

    async def initialize(self) -> None:
        """Finishes what a claim from the pool, or a worker that died, left undone."""
        if self.record.has_identity:
            self._throttle.release_inherited()
        if self.record.ended:
            return
        if self.record.run_state is RunState.PAUSED:
            self._watch(lambda: self._watch_idleness(self._is_paused))
            return
        try:
            # Before any command, whose synced files would otherwise be collected after a crash of the host.
            await asyncio.gather(asyncio.to_thread(self.machine.persist_record), self._set_identity())
        except (SpaceError, OSError) as error:
            self.machine.request_stop(f"the sandbox could not be given its identity: {error}")
            return
        if self.record.run_state is RunState.CHANGING:
            await self.resume()
        elif not self.record.ended and self.machine.slot.cgroup.is_frozen():
            self.waits_for_memory = True
        else:
            self._allow_connections()

    def freeze_for_memory(self) -> bool:
        """Freezes it without the guest's help, unless it is paused or changing. Calls wait for the thaw."""
        if self.record.ended or not (self._is_connectable.is_set() or self.waits_for_memory):
            return False
        self.waits_for_memory = True
        self._block_connections()
        return self.machine.slot.cgroup.freeze()

    def thaw_for_memory(self) -> None:
        if self.waits_for_memory:
            self.waits_for_memory = False
            if not self.record.ended:
                self._lease.thaw(self.machine.slot.cgroup)
                self._allow_connections()

    def notify_frozen(self) -> None:
        """Keeps the calls that are under way from timing out."""
        self._notify(MachineStatus(self.id, self.record.generation, None, waits_for_memory=True))

    def force_pause(self, reason: str) -> None:
        """Pauses a running machine at once, without its agent. The caller need not hold the lock."""

        async def pause() -> None:
            with suppress(SpaceError, OSError):  # It has ended, or the next operation repairs it.
                await self._pause_runtime()
            self._notify(self.status)

        self.thaw_for_memory()
        self.record.run_state = RunState.CHANGING
        self.record.is_frozen = False
        self.record.paused_because = reason
        self._block_connections()
        self._forced_pause = self._tasks.start(pause(), f"pausing {self.id}")

    async def pause(self) -> None:
        self._require_alive()
        if self.record.run_state is RunState.CHANGING or self.record.paused_because:
            await self.resume()
        if self.record.run_state is RunState.PAUSED:
            return
        self.thaw_for_memory()
        self._set_run_state(RunState.CHANGING)
        self._block_connections()
        try:
            self.record.files_only_reason = await self.machine.unless_ended(self.machine.agent.freeze())
            self.record.is_frozen = True
        except SpaceError:  # A guest cannot refuse to be paused, though it can refuse to be saved.
            self.record.is_frozen = False
        self._notify(MachineStatus(self.id, self.record.generation, None))  # Cuts the calls under way.
        await self._pause_runtime()

    async def resume(self) -> None:
        if self._forced_pause:
            await asyncio.wait([self._forced_pause])
        self._require_alive()
        self.record.paused_because = None
        if self.record.run_state is RunState.RUNNING:
            return
        self.thaw_for_memory()
        self._throttle.release()
        with suppress(OSError):  # A full disk must not keep it from running on.
            self._set_run_state(RunState.CHANGING)
        async with asyncio.timeout(_CONTROL_TIMEOUT_S):
            await self.machine.unless_ended(self._runtime.resume(self.machine.slot))
        try:
            await self.machine.unless_ended(
                self.machine.agent.resume(None, self.record.generation, keeps_calls=True)
            )
        except SpaceError as error:
            self._require_alive()
            logger.warning("sandbox %s runs on, but its agent has failed: %s", self.id, error)
        self._allow_connections()
        with suppress(OSError):
            self._set_run_state(RunState.RUNNING)

    async def capture(self, target: Path) -> str | None:
        self._require_alive()
        if self.record.run_state is not RunState.PAUSED:
            raise ServiceUnavailable("the sandbox must be paused first")
        if not self.record.is_frozen:
            raise GuestError("the sandbox's agent did not answer, so a copy of it could not be woken")
        machine = self.machine
        if self.record.files_only_reason and self.record.has_overlay and (disk := machine.disk):
            await self.capture_disk(disk, target)
            return self.record.files_only_reason
        if (reason := self.record.files_only_reason) and not machine.disk:
            raise FailedPrecondition(f"the sandbox has no disk, so it is saved whole or not at all: {reason}")
        self._throttle.release()
        self.is_capturing = True
        try:
            return await self._runtime.capture(machine.slot, self.record.spec, machine.origin, target)
        finally:
            self.is_capturing = False

    async def capture_disk(self, disk: Path, target: Path) -> str | None:
        """Copies the paused machine's disk, even without its agent. Returns a warning if files may lag."""
        self._require_alive()
        if self.record.run_state is not RunState.PAUSED:
            raise ServiceUnavailable("the sandbox must be paused first")
        await self.sync_disk()
        await asyncio.to_thread(files.clone, disk, target / disk.name)
        return None if self.record.is_frozen else "its agent did not answer, so unsynced writes may be lost"

    def capture_mib(self) -> int:
        """Returns the most disk that a capture takes. It blocks."""
        machine = self.machine
        # A disk image is cloned, which takes no room. Files that are kept otherwise are copied.
        files_mib = 0 if machine.disk else machine.size_mib()
        return self._runtime.capture_mib(machine.slot, self.record.spec, machine.origin) + files_mib

    def can_resize(self, shape: Shape) -> bool:
        """A Pod's limits are fixed. It may have the shape already, from a resize whose reply was lost."""
        if self.record.ended or self.record.pod:
            return False
        return shape == self.record.spec.shape or self._runtime.can_resize(self.record.spec.shape, shape)

    async def clone_disk(self, directory: Path) -> Path:
        """Pauses the machine and copies its disk, with the files of one moment, synced or not."""
        if reason := self.record.paused_because:
            raise Conflict(f"the sandbox is paused: {reason}")
        if not (disk := self.machine.disk):
            raise not_running("it has no disk")
        was_paused = self.record.run_state is RunState.PAUSED
        try:
            await self.pause()
            if not self.record.is_frozen:
                raise GuestError("the sandbox's agent did not answer, so its files could not be synced")
            await self.sync_disk()
            await asyncio.to_thread(files.clone, disk, directory / disk.name)
        finally:
            if not was_paused:
                await self.resume()
        return directory / disk.name

    async def sync_disk(self) -> None:
        if self.record.ended:
            return
        try:
            await self._runtime.sync_disk(self.machine.slot, self.record.spec.shape)
        except (HostError, OSError):
            self._require_alive()  # A backup holds no lock, so a suspend or a delete can end the machine.
            raise

    async def connect(self) -> socket.socket:
        self._lease.require_valid()
        try:
            while not self.record.ended:
                if not self._is_connectable.is_set():
                    async with asyncio.timeout(_RESUME_TIMEOUT_S):
                        await self.machine.unless_ended(self._is_connectable.wait())
                self._throttle.release()
                connection = await self.machine.connect()
                if self._is_connectable.is_set():
                    return connection
                connection.close()
        except TimeoutError:
            pass
        except GuestError:
            if not self.record.ended and self._is_connectable.is_set():
                raise
        if self.record.ended:
            raise not_running(self.record.ended)
        raise ServiceUnavailable("the sandbox is paused, or being saved", reason=PAUSED)

    def listen(self) -> list[socket.socket]:
        self._require_alive()
        slot = self.machine.slot
        shim = [self.record.pod.connect()] if self.record.pod else []
        opened, slot.listeners = slot.listeners, []
        try:
            return [*(opened or network.listen(slot.network)), *shim]
        except OSError as error:
            for unused in shim:
                unused.close()
            # They are on their way to the gateway, or it is still ending.
            if error.errno == errno.EADDRINUSE:
                raise ServiceUnavailable("the sandbox's listeners are in use") from None
            raise

    @property
    def _runtime(self) -> Runtime:
        return self._runtimes.get(self.record.spec.environment)

    async def _set_identity(self) -> None:
        if not self.record.has_identity:
            await self.machine.unless_ended(self.machine.agent.resume(hostname_of(self.id)))
            self.record.has_identity = True
            self.machine.save_record()

    async def _pause_runtime(self) -> None:
        async with asyncio.timeout(_CONTROL_TIMEOUT_S):
            await self.machine.unless_ended(self._runtime.pause(self.machine.slot))
        self._watch(lambda: self._watch_idleness(self._is_paused))
        self._set_run_state(RunState.PAUSED)

    def _block_connections(self) -> None:
        self._is_connectable.clear()
        if self._watcher:
            self._watcher.cancel()

    def _find_restless_runtime(self) -> RestlessRuntime | None:
        with suppress(SpaceError, OSError):  # It has ended, or cannot be looked at now.
            runtime, slot = self._runtime, self.machine.slot
            if process := runtime.restless_process(slot):
                return RestlessRuntime(process, runtime.polls, partial(runtime.guest_processes, slot))
        return None

    async def _watch_idleness(self, is_empty: Callable[[], Awaitable[bool]]) -> None:
        await self._throttle.watch(is_empty, lambda: self.is_capturing)

    async def _is_paused(self) -> bool:
        return self.record.run_state is RunState.PAUSED

    def _require_alive(self) -> None:
        if self.record.ended:
            raise not_running(self.record.ended)

    def _set_run_state(self, run_state: RunState) -> None:
        self.record.run_state = run_state
        self.machine.save_record()

    def _allow_connections(self) -> None:
        async def watch() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(liveness.watch(self.machine, self._silence_s, self._lease))
                # Through a client of its own, whose calls do not release the throttle.
                tasks.create_task(self._watch_idleness(AgentClient(self.machine.connect).is_empty))

        self._is_connectable.set()
        self._watch(watch)

    def _watch(self, watch: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def until_ended() -> None:
            with suppress(GuestError):
                await self.machine.unless_ended(watch())

        if self._watcher:
            self._watcher.cancel()
        self._watcher = self._tasks.start(until_ended(), f"watch on {self.id}")


def not_running(reason: str) -> Conflict:
    return Conflict(f"the sandbox is not running: {reason}", reason="sandbox_not_running")
