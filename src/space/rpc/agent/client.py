"""The client of a guest's agent. Every length has a cap and every wait a deadline."""

import asyncio
import dataclasses
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self, TypeVar

from space.guest import protocol
from space.guest.protocol import Op, SpawnRequest
from space.model.errors import GuestError, InvalidRequest, ServiceUnavailable, SpaceError
from space.rpc.agent.calls import (
    BUSY_TIMEOUT_S,
    REPLY_TIMEOUT_S,
    AgentTooOld,
    CallConnection,
    CallStream,
    Interrupted,
    Refused,
    unexpected_reply,
)
from space.rpc.agent.pool import ConnectionPool
from space.rpc.agent.replies import (
    Activity,
    Gap,
    KeepAlive,
    Ok,
    OutputEvent,
    Position,
    ProcessExit,
    ProcessInfo,
    Sample,
    Started,
    Unsavable,
)
from space.rpc.agent.resumption import ResumableCall
from space.rpc.agent.timeouts import GuestTimeouts
from space.telemetry import tracing

T = TypeVar("T")

PAUSED = "sandbox_paused"
"""The `reason` with which a worker gives up waiting for a sandbox to run."""

_WHY_UNSAVABLE = {
    "docker": "Docker is in use, and gVisor cannot save its networks. "
    "Stop the containers and Docker's clients first, or use a virtual machine",
    "devices": "it has network devices of its own, which gVisor cannot save. "
    "Delete them first, or use a virtual machine",
}
_CLOCK_STALE_AFTER_S = 0.5
_CLOCK_ATTEMPTS = 3
# An honest agent lists at most this many, and a longer list would cost the host memory.
_MAX_LISTED = 512
# The rest of the frame is for its directory, its user and its note.
_MAX_ENCODED_COMMAND_BYTES = protocol.MAX_REQUEST_BYTES * 3 // 4
_BUSYBOX = "/.space/bin/busybox"
_IN_BEST_SHELL = (
    'for each in /bin/bash bash /bin/sh; do command -v $each >/dev/null && exec $each -c "$1"; done; '
    'exec "$0" sh -c "$1"'
)


@dataclass(frozen=True)
class CommandSpec(SpawnRequest):
    """A command that fits in a request."""

    cwd_as_root: bool = False
    """The caller asked for `is_in_workdir`, which an old agent would ignore."""

    def __post_init__(self) -> None:
        # The agent would hang up on a larger request without an error.
        if len(json.dumps([self.argv, self.env])) > _MAX_ENCODED_COMMAND_BYTES:
            raise InvalidRequest(
                f"the command and all its variables exceed {_MAX_ENCODED_COMMAND_BYTES} bytes as JSON",
                field="env",
            )

    @property
    def version(self) -> int:
        """The oldest agent's that can start it."""
        return 3 if self.shell or self.cwd_as_root else 2 if self.once or self._is_string else 1

    def for_version_1(self) -> Self:
        """Drops `once`, and has the agent's BusyBox look for bash, as a later agent does itself."""
        argv = (
            [_BUSYBOX, "sh", "-c", _IN_BEST_SHELL, _BUSYBOX, self.argv[-1]] if self._is_string else self.argv
        )
        return dataclasses.replace(self, argv=argv, once="")

    @property
    def _is_string(self) -> bool:
        return self.accepts_any_shell and self.argv == protocol.under_bash(self.argv[-1])


class Attachment:
    """A process's events, which end with its ProcessExit."""

    def __init__(self, call: CallConnection, pid: int) -> None:
        self.pid = pid
        self._call = call

    async def next(self) -> OutputEvent | Gap | KeepAlive | ProcessExit:
        event = await self._call.receive()
        self._call.takes_heartbeats = True
        if isinstance(event, OutputEvent | ProcessExit):
            # Reading what is already buffered never yields, and a flood must not starve other requests.
            await asyncio.sleep(0)
        elif isinstance(event, Gap | KeepAlive):
            await asyncio.sleep(0.01)  # Rare from an honest agent.
        else:
            raise unexpected_reply()
        return event

    async def feed(self, data: bytes) -> None:
        """Sends at most MAX_CHUNK_BYTES of input. Empty data means EOF."""
        await self._call.send(protocol.encode_input(data))

    async def wait_exit(self) -> ProcessExit:
        while not isinstance(event := await self.next(), ProcessExit):
            pass
        return event


class InputWriter:
    """Writes to a process's input."""

    def __init__(self, call: CallConnection, offset: int) -> None:
        self.offset = offset
        """How many of this writer's bytes the process had taken when the call began."""
        self._call = call

    async def write(self, data: bytes) -> None:
        """Returns once the process has taken the data: at most MAX_CHUNK_BYTES, or empty for EOF."""
        await self._call.send(protocol.encode_input(data))
        await self._call.wait_for(Ok, None)


class AgentClient:
    def __init__(
        self,
        connect: Callable[[], Awaitable[socket.socket]],
        is_running: Callable[[], Awaitable[bool]] | None = None,
        pool: ConnectionPool | None = None,
    ) -> None:
        """Calls wait through a save. `is_running` distinguishes that from a pause, suspension or rollback.

        With a `pool`, it keeps connections, and `abort` must be called when the machine pauses or ends.
        """
        self.timeouts = GuestTimeouts()
        self._pool = pool or ConnectionPool()
        self._keeps_connections = pool is not None
        self._connect = connect
        self._is_running = is_running or _never
        self._calls: set[CallConnection] = set()
        self._last_failure: SpaceError | None = None

    def abort(self, failure: SpaceError) -> None:
        """Ends every open call. A machine that has died sends no reset that would."""
        self._last_failure = failure
        for call in self._calls:
            call.abort(failure)
        self._pool.close(self)

    def note_frozen(self) -> None:
        """Lets every open call wait on, since the host has frozen the guest."""
        self.timeouts.restart()
        for call in self._calls:
            call.add_heartbeat()

    def set_keeps_connections(self, keeps: bool) -> None:
        """Turning it off closes the idle connections, and the others when their calls end."""
        self._keeps_connections = keeps
        if not keeps:
            self._pool.close(self)
            for call in self._calls:
                call.may_be_kept = False

    async def join(self, certificate: str) -> None:
        await self._call(Op.JOIN_NETWORK, Ok, certificate=certificate)

    async def freeze(self) -> str | None:
        """Returns why only its files can be saved, if that is so."""
        if isinstance(reply := await self._call(Op.FREEZE, object), Unsavable):
            return _WHY_UNSAVABLE[reply.cause]
        if not isinstance(reply, Ok):
            raise unexpected_reply()
        return None

    async def resume(self, hostname: str | None, epoch: int = 0, *, keeps_calls: bool = False) -> None:
        """The handshake after a restore or a pause. A hostname makes it a new sandbox.

        The file calls that were under way are undone, unless it `keeps_calls` for their callers to resume.
        """
        async with self._open(
            Op.RESUME, hostname=hostname, epoch=epoch, keeps_calls=keeps_calls, entropy=secrets.token_hex(64)
        ) as call:
            sent_at = time.monotonic()
            await call.expect(Ok)
        # A guest that has just been restored can be slow to read the time that it was sent.
        if time.monotonic() - sent_at > _CLOCK_STALE_AFTER_S:
            await self.correct_clock()

    async def activity(self) -> Activity:
        return await self._call(Op.GET_ACTIVITY, Activity)

    async def is_empty(self) -> bool:
        """Whether every command has ended, and all its descendants."""
        return (await self.activity()).is_empty

    async def usage(self) -> list[Sample]:
        """Returns the last hour's samples. Sampling starts at the first such call."""
        async with self._open(Op.GET_USAGE) as call:
            return await call.gather(Sample, protocol.MAX_SAMPLES)

    async def correct_clock(self) -> None:
        """Repeats a slow call, which leaves the clock behind by as long as the guest took to read it."""
        for _ in range(_CLOCK_ATTEMPTS):
            async with self._open(Op.SET_CLOCK) as call:
                sent_at = time.monotonic()
                await call.expect(Ok)
            if time.monotonic() - sent_at <= _CLOCK_STALE_AFTER_S:
                return

    @asynccontextmanager
    async def attach(
        self, process_id: str, command: CommandSpec | None, after_id: int = 0, *, reports_end: bool = False
    ) -> AsyncIterator[Attachment]:
        """With a command, starts the process unless the agent already knows it.

        With `reports_end`, a heartbeat comes at once if no event lies after `after_id`.
        """
        to_start = dataclasses.asdict(command) if command else None
        async with self._open(
            Op.ATTACH,
            version=command.version if command else 1,
            process_id=process_id,
            command=to_start,
            after_id=after_id,
            reports_end=reports_end,
        ) as call:
            pid = (await call.expect(Started)).pid
            call.takes_heartbeats = not reports_end  # There, the first one has a meaning.
            yield Attachment(call, pid)

    async def processes(self, after: str, limit: int) -> list[ProcessInfo]:
        listed: list[ProcessInfo] = []
        async with self._open(Op.LIST_PROCESSES, after=after, limit=limit) as call:
            try:
                async with self.timeouts.after(REPLY_TIMEOUT_S):
                    while not isinstance(reply := await call.receive(), Ok):
                        if not isinstance(reply, ProcessInfo) or len(listed) == min(limit, _MAX_LISTED):
                            raise unexpected_reply()
                        listed.append(reply)
            except TimeoutError:
                raise GuestError("timed out: the sandbox's agent did not finish its list") from None
        return listed

    async def process(self, process_id: str) -> ProcessInfo:
        return await self._call(Op.GET_PROCESS, ProcessInfo, process_id=process_id)

    async def signal(self, process_id: str, number: int) -> None:
        await self._call(Op.SIGNAL, Ok, process_id=process_id, signal=number)

    async def kill(self, process_id: str) -> None:
        await self._call(Op.KILL, Ok, process_id=process_id)

    async def signal_background(self, pid: int, number: int) -> None:
        """Signals a process that a command has left, and its descendants."""
        await self._call(Op.SIGNAL_BACKGROUND, Ok, version=3, pid=pid, signal=number)

    async def resize(self, process_id: str, columns: int, rows: int) -> None:
        await self._call(Op.RESIZE, Ok, process_id=process_id, columns=columns, rows=rows)

    async def set_commands_paused(self, is_paused: bool) -> None:
        """Stops or continues every command. Later calls are served as usual."""
        await self._call(Op.PAUSE_COMMANDS, Ok, is_held=is_paused)

    @asynccontextmanager
    async def open_input(self, process_id: str, writer: str) -> AsyncIterator[InputWriter]:
        async with self._open(Op.WRITE_INPUT, process_id=process_id, writer=writer) as call:
            yield InputWriter(call, (await call.expect(Position)).offset)

    @asynccontextmanager
    async def tunnel(self, port: int, spares_loopback: bool = False) -> AsyncIterator[CallConnection]:
        """Its `reader` and `writer` are a connection to that port of the guest's."""
        async with self._open(Op.TUNNEL, port=port, spares_loopback=spares_loopback) as call:
            call.may_be_kept = False
            await call.expect(Ok)
            yield call

    async def _call(self, op: Op, reply: type[T], /, **arguments: object) -> T:
        async with self._open(op, **arguments) as call:
            return await call.expect(reply)

    @asynccontextmanager
    async def _open(self, op: Op, /, **arguments: object) -> AsyncIterator[CallConnection]:
        """Pass a `version` if an older agent would get the call wrong. That one then raises AgentTooOld."""
        with tracing.calling(f"guest {op}"):  # The trace is never passed on to the guest.
            while True:
                async with self._send_request({"call": op, **arguments}) as call:
                    try:
                        await call.wait_accepted()
                    except Refused:
                        continue
                    yield call
                    return

    @asynccontextmanager
    async def open_resumable(self, request: protocol.Message) -> AsyncIterator[CallStream]:
        """Opens a file call, which survives a checkpoint or a fork and runs only once."""
        with tracing.calling(f"guest {request['call']}"):
            async with ResumableCall(request, self._send_request, self._is_running, self.timeouts) as call:
                yield call

    async def call_with_retry(
        self, op: Op, read: Callable[[CallConnection], Awaitable[T]], /, **arguments: object
    ) -> T:
        """Repeats the call if a save cuts it. From version 2, the agent gives a repeat the same reply."""
        request, cut = arguments | {"call_id": secrets.token_hex(8)}, None
        while True:
            try:
                async with self._open(op, **request) as call:
                    return await read(call)
            except AgentTooOld as error:
                raise cut or error from None
            except Interrupted as error:
                if not await self._is_running():
                    raise
                request, cut = request | {"version": 2, "is_repeat": True}, error

    @asynccontextmanager
    async def _send_request(self, request: protocol.Message) -> AsyncIterator[CallConnection]:
        call = self._pool.take(self) or await self._new_connection()
        self._calls.add(call)
        try:
            call.may_be_kept = self._keeps_connections
            # The time is read last, since connecting to a guest that has just been restored is slow.
            message = {
                "version": 1,
                "now_ns": time.time_ns(),
                "keeps_connection": call.may_be_kept,
                **request,
            }
            call.writer.write(protocol.encode_message(message))
            yield call
        finally:
            self._calls.discard(call)
            self._pool.release(self, call)

    async def _new_connection(self) -> CallConnection:
        while True:
            earlier_failure = self._last_failure
            call = await CallConnection.over(await self._connect_after_save(), self.timeouts)
            if not (failure := self._last_failure) or failure is earlier_failure:
                return call
            # The failure came while connecting, so the agent has received nothing yet.
            call.close()
            if not (isinstance(failure, Interrupted) and await self._is_running()):
                raise failure

    async def _connect_after_save(self) -> socket.socket:
        deadline = time.monotonic() + BUSY_TIMEOUT_S
        while True:
            try:
                return await self._connect()
            except ServiceUnavailable as error:
                is_paused = error.details.get("reason") == PAUSED
                if not (is_paused and time.monotonic() < deadline and await self._is_running()):
                    raise


async def _never() -> bool:
    return False
