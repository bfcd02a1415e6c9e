"""A machine that belongs to a sandbox: pausing it, and reaching it."""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from space.linux import files
from space.linux.processes import ProcessId
from space.model.errors import Conflict, GuestError, ServiceUnavailable, SpaceError
from space.model.ids import hostname_of
from space.rpc.agent.client import PAUSED, AgentClient
from space.rpc.worker.messages import MachineStatus
from space.tasks import Tasks
from space.worker.machines import network
from space.worker.machines.machine import Machine, RunState
from space.worker.node.environments import Runtimes
from space.worker.node.lease import NodeLease
from space.worker.runtimes.interface import Runtime
from space.worker.sandboxes import liveness
from space.worker.sandboxes.idle_throttle import IdleThrottle

_ORDER_WITHIN_S = 120
# A fork or a checkpoint pauses it for a moment, which a caller should not notice.
_WAIT_RUNNING_S = 30

logger = logging.getLogger(__name__)


class SandboxMachine:
    """The caller of `settle`, `pause`, `resume`, `capture` and `clone_disk` holds the sandbox's turn."""

    def __init__(
        self,
        sandbox_id: str,
        machine: Machine,
        runtimes: Runtimes,
        tasks: Tasks,
        silence_s: int,
        fence: NodeLease,
        tell: Callable[[MachineStatus], None],
    ) -> None:
        self.id = sandbox_id
        self.machine = machine
        self.record = machine.record
        self.agent = AgentClient(self.connect)
        """For long calls that do not hold the turn. They are cut when the control plane's are."""
        self.is_leaving = False
        """The sandbox goes on without this machine, so its end is no news."""
        self._runtimes = runtimes
        self._tasks = tasks
        self._silence_s = silence_s
        self._fence = fence
        self._tell = tell
        self._usable = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._doze = IdleThrottle(self._find_restless)
        machine.on_call = self._doze.stir
        self._is_capturing = False
        self._halting: asyncio.Task[None] | None = None

    @property
    def status(self) -> MachineStatus:
        record = self.record
        has_disk = bool(record.ended and self.machine.disk)
        return MachineStatus(
            self.id,
            record.generation,
            record.ended,
            record.motion is RunState.PAUSED,
            record.was_stopped,
            has_disk,
            record.paused_because,
        )

    async def settle(self) -> None:
        """Finishes what a claim from the pool, or a worker that died, left undone."""
        if self.record.has_identity:
            self._doze.end_inherited()
        if self.record.ended:
            return
        if self.record.motion is RunState.PAUSED:
            self._watch(lambda: self._doze.watch(self._lies_still))
            return
        try:
            # Before any command, whose synced files would otherwise be collected after a crash of the host.
            await asyncio.gather(asyncio.to_thread(self.machine.claim_disk), self._identify())
        except (SpaceError, OSError) as error:
            self.machine.request_stop(f"the sandbox could not be given its identity: {error}")
            return
        if self.record.motion is RunState.CHANGING:
            await self.resume()
        else:
            self._open()

    def halt(self, why: str) -> None:
        """Pauses a running machine at once, without its agent. The caller need not hold the turn."""

        async def halt() -> None:
            with suppress(SpaceError, OSError):  # It has ended, or the next operation mends it.
                await self._stand_still()
            self._tell(self.status)

        self.record.motion, self.record.is_frozen, self.record.paused_because = RunState.CHANGING, False, why
        self._close()
        self._halting = self._tasks.start(halt(), f"pausing {self.id}")

    async def pause(self) -> None:
        self._require_alive()
        if self.record.motion is RunState.CHANGING or self.record.paused_because:
            await self.resume()
        if self.record.motion is RunState.PAUSED:
            return
        self._note(RunState.CHANGING)
        self._close()
        try:
            await self.machine.unless_ended(self.machine.agent.freeze())
            self.record.is_frozen = True
        except SpaceError:  # A guest cannot refuse to be paused, though it can refuse to be saved.
            self.record.is_frozen = False
        self._tell(MachineStatus(self.id, self.record.generation, None))
        await self._stand_still()

    async def resume(self) -> None:
        if self._halting:
            await asyncio.wait([self._halting])
        self._require_alive()
        self.record.paused_because = None
        if self.record.motion is RunState.RUNNING:
            return
        self._doze.stir()
        with suppress(OSError):  # A full disk must not keep it from running on.
            self._note(RunState.CHANGING)
        async with asyncio.timeout(_ORDER_WITHIN_S):
            await self.machine.unless_ended(self._runtime.resume(self.machine.slot))
        try:
            await self.machine.unless_ended(
                self.machine.agent.resume(None, self.record.generation, keeps_calls=True)
            )
        except SpaceError as error:
            self._require_alive()
            logger.warning("sandbox %s runs on, but its agent has failed: %s", self.id, error)
        self._open()
        with suppress(OSError):
            self._note(RunState.RUNNING)

    async def capture(self, target: Path) -> str | None:
        self._require_alive()
        if self.record.motion is not RunState.PAUSED:
            raise ServiceUnavailable("the sandbox must be paused first")
        if not self.record.is_frozen:
            raise GuestError("the sandbox's agent did not answer, so a copy of it could not be woken")
        machine = self.machine
        self._doze.stir()
        self._is_capturing = True
        try:
            return await self._runtime.capture(machine.slot, self.record.spec, machine.origin, target)
        finally:
            self._is_capturing = False

    async def clone_disk(self, directory: Path) -> Path:
        """A copy that has the files of one moment, synced or not. It pauses the machine for that."""
        if why := self.record.paused_because:
            raise Conflict(f"the sandbox is paused: {why}")
        if not (disk := self.machine.disk):
            raise not_running("it has no disk")
        was_paused = self.record.motion is RunState.PAUSED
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
        if not self.record.ended:
            await self._runtime.sync_disk(self.machine.slot, self.record.spec.shape)

    async def connect(self) -> socket.socket:
        self._fence.require_open()
        try:
            while not self.record.ended:
                if not self._usable.is_set():
                    async with asyncio.timeout(_WAIT_RUNNING_S):
                        await self.machine.unless_ended(self._usable.wait())
                self._doze.stir()
                connection = await self.machine.connect()
                if self._usable.is_set():
                    return connection
                connection.close()
        except TimeoutError:
            pass
        except GuestError:
            if not self.record.ended and self._usable.is_set():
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

    async def _identify(self) -> None:
        if not self.record.has_identity:
            await self.machine.unless_ended(self.machine.agent.resume(hostname_of(self.id)))
            self.record.has_identity = True
            self.machine.save_record()

    async def _stand_still(self) -> None:
        async with asyncio.timeout(_ORDER_WITHIN_S):
            await self.machine.unless_ended(self._runtime.pause(self.machine.slot))
        self._watch(lambda: self._doze.watch(self._lies_still))
        self._note(RunState.PAUSED)

    def _close(self) -> None:
        self._usable.clear()
        if self._watcher:
            self._watcher.cancel()

    def _find_restless(self) -> ProcessId | None:
        with suppress(SpaceError, OSError):  # It has ended, or cannot be looked at now.
            return self._runtime.restless_process(self.machine.slot)
        return None

    async def _lies_still(self) -> bool:
        return self.record.motion is RunState.PAUSED and not self._is_capturing

    def _require_alive(self) -> None:
        if self.record.ended:
            raise not_running(self.record.ended)

    def _note(self, motion: RunState) -> None:
        self.record.motion = motion
        self.machine.save_record()

    def _open(self) -> None:
        async def watch() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(liveness.watch(self.machine, self._silence_s, self._fence))
                # By an agent of its own, whose calls do not stir it.
                tasks.create_task(self._doze.watch(AgentClient(self.machine.connect).is_empty))

        self._usable.set()
        self._watch(watch)

    def _watch(self, watch: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def until_the_end() -> None:
            with suppress(GuestError):
                await self.machine.unless_ended(watch())

        if self._watcher:
            self._watcher.cancel()
        self._watcher = self._tasks.start(until_the_end(), f"watch on {self.id}")


def not_running(why: str) -> Conflict:
    return Conflict(f"the sandbox is not running: {why}", reason="sandbox_not_running")
