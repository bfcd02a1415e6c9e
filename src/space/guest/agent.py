"""The agent's server. Each connection from the host carries one call or stream at a time."""

import asyncio
import json
import os
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.guest import compat, profile, protocol, trust, tunnels, variables
from space.guest.connections import Connection
from space.guest.docker import MARKER
from space.guest.docker.service import DockerService
from space.guest.fs.helpers import FileHelpers
from space.guest.fs.polled_watchers import PolledWatchers
from space.guest.fs.resumption import ResumableCalls
from space.guest.hostname import set_hostname
from space.guest.kernels.gvisor import GvisorKernel
from space.guest.kernels.interface import CGROUPS, GuestKernel, memory_bytes
from space.guest.kernels.linux import LinuxKernel
from space.guest.process import spool
from space.guest.process.activity import WorkDetector
from space.guest.process.background import BackgroundLogs
from space.guest.process.history import History
from space.guest.process.output import BURST_BYTES, MAX_BURSTING, Gap, OutputLog, Outputs, Reader
from space.guest.process.processes import Processes
from space.guest.process.spawn import Spawner
from space.guest.protocol import OK, CallError, FileOp, FrameKind, Message, Op, encode_message, encode_output
from space.guest.shells.registry import Shells
from space.guest.usage import UsageSampler

_MAX_OUTPUT_BUDGET_BYTES = 64 * 1024 * 1024
# Below this, a step would mostly add the call's own delay to the clock.
_CLOCK_TOLERANCE_NS = 500_000_000
_READER_RECONNECT_TIMEOUT_S = 10

Handler = Callable[..., Awaitable[Message]]
"""Gets the request's fields and `to_host` by keyword, and takes those that it does not use as `**_`."""
StreamHandler = Callable[..., Awaitable[bool | None]]
"""Also gets `from_host`, and reads the connection itself. Returns whether that takes another call."""


class Agent:
    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        budget_bytes = min(memory_bytes("MemTotal") // 12, _MAX_OUTPUT_BUDGET_BYTES)
        self._outputs = Outputs(budget_bytes, spools := spool.Spools())
        has_cgroup_v2 = (CGROUPS / "cgroup.controllers").exists()
        self._docker = DockerService(is_gvisor=not has_cgroup_v2) if os.access(MARKER, os.F_OK) else None
        self._kernel: GuestKernel = (
            LinuxKernel(tasks, self._outputs.budget_bytes) if has_cgroup_v2 else GvisorKernel(tasks)
        )
        spawner = Spawner(self._kernel)
        self._background = BackgroundLogs(spools)
        shells = Shells(tasks, self._kernel, spawner)
        self._processes = Processes(tasks, self._kernel, self._outputs, self._background, shells.spawn)
        self._helpers = FileHelpers(self._kernel, spawner)
        not_work = (self._helpers, self._kernel.launcher_pids, self._docker or ())
        self._work = WorkDetector(self._kernel.is_empty, *not_work)
        if self._docker:
            self._docker.listen(tasks, self._kernel, spawner, on_start=self._work.start_sampling)
        self._resumable = ResumableCalls(self._helpers)
        watchers, self._usage = PolledWatchers(self._helpers), UsageSampler()
        history = History(self._processes)
        self._connections: set[Connection] = set()
        self._frozen: list[OutputLog] = []
        self._reader_timeout: asyncio.TimerHandle | None = None
        self._inherited_epoch = 0
        self._handlers: dict[str, Handler] = {
            Op.JOIN_NETWORK: self._join_network,
            Op.FREEZE: self._freeze,
            Op.RESUME: self._resume,
            Op.SET_CLOCK: self._set_clock,
            Op.GET_ACTIVITY: self._get_activity,
            Op.ATTACH: self._attach,
            Op.LIST_PROCESSES: self._list_processes,
            Op.GET_PROCESS: self._get_process,
            Op.LIST_COMMANDS: history.list_commands,
            Op.GET_COMMAND: history.get_command,
            Op.LIST_BACKGROUND: history.list_background,
            Op.SIGNAL_BACKGROUND: history.signal_background,
            Op.OPEN_SHELL: shells.open,
            Op.LIST_SHELLS: shells.list,
            Op.CLOSE_SHELL: shells.close,
            Op.SIGNAL: self._signal,
            Op.KILL: self._kill,
            Op.RESIZE: self._resize,
            Op.PAUSE_COMMANDS: self._pause_commands,
            Op.GET_USAGE: self._get_usage,
            Op.CREATE_WATCHER: watchers.create,
            Op.POLL_WATCHER: watchers.poll,
            Op.REMOVE_WATCHER: watchers.remove,
        }
        self._stream_handlers: dict[str, StreamHandler] = {
            Op.WRITE_INPUT: self._write_input,
            Op.TUNNEL: tunnels.tunnel,
            **dict.fromkeys(FileOp, self._serve_file_call),
        }

    async def kill_orphans(self) -> None:
        """Kills an earlier agent's commands, since nobody could read, stop or time out those."""
        for group in self._kernel.groups():
            await group.kill()
            group.release()
        spool.remove_leftovers()
        self._background.adopt_leftovers()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("peername")
        if not peer or peer[0] != protocol.HOST_ADDRESS:
            writer.transport.abort()
            return
        task = asyncio.current_task()
        assert task
        self._connections.add(connection := Connection(reader, writer, task))
        try:
            # A short frame must not wait for the last one's acknowledgement. gVisor's sockets do not
            # inherit this from their listener.
            with suppress(OSError):
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.TaskGroup() as tasks:
                with suppress(OSError, EOFError, protocol.ProtocolError, CallError):
                    await self._read_frames(connection, tasks)
                if connection.call:
                    connection.call.cancel()
        finally:
            self._connections.remove(connection)
            writer.transport.abort()

    async def _read_frames(self, connection: Connection, tasks: asyncio.TaskGroup) -> None:
        """Starts each call and passes input to its command, until the host hangs up."""
        request: Message = {}
        while True:
            kind, payload = await protocol.read_frame(connection.reader, protocol.MAX_REQUEST_BYTES)
            if kind is FrameKind.STDIN:
                await self._processes.find(request.get("process_id", "")).feed(payload)
            elif not connection.is_refusing:
                request = json.loads(payload)
                request["call"] = compat.ALIASES.get(request["call"], request["call"])
                connection.is_idle, connection.is_kept = False, request.get("keeps_connection", False)
                if request["version"] > protocol.VERSION or request["call"] not in self._stream_handlers:
                    connection.call = tasks.create_task(self._serve_call(request, connection))
                elif not await self._serve_stream(request, connection):
                    return

    async def _serve_call(self, request: Message, connection: Connection) -> None:
        try:
            if request["version"] > protocol.VERSION or request["call"] not in self._handlers:
                raise CallError("unsupported", f"the agent (protocol {protocol.VERSION}) is too old")
            reply = await self._handlers[request["call"]](**request, to_host=connection.writer)
        except CallError as error:
            reply = error.reply
        except ConnectionError:
            connection.task.cancel()  # It cannot notice a hang-up while it is blocked on the command.
            return
        except Exception as error:  # noqa: BLE001 - One broken call must not end every command's stream.
            traceback.print_exc()
            reply = CallError("internal", f"the agent failed: {error}").reply
        connection.writer.write(encode_message(reply, is_last=connection.is_kept))
        self._end_call(connection)

    async def _serve_stream(self, request: Message, connection: Connection) -> bool:
        """Returns whether the connection takes another call."""
        handler, reader, writer = self._stream_handlers[request["call"]], connection.reader, connection.writer
        try:
            if await handler(**request, from_host=reader, to_host=writer):
                self._end_call(connection)
        except CallError as error:
            writer.write(encode_message(error.reply))
            await reader.read(1)
        return connection.is_idle

    def _end_call(self, connection: Connection) -> None:
        connection.is_idle = connection.is_kept
        if self._resumable.is_frozen:
            connection.refuse_calls()

    async def _serve_file_call(
        self, from_host: asyncio.StreamReader, to_host: asyncio.StreamWriter, **request: object
    ) -> bool:
        if self._resumable.is_frozen:
            await from_host.read(1)  # The host hangs up, and repeats the call after the save.
            return False
        # The host sends nothing more until the helper has replied, so the reader has buffered nothing.
        connection = to_host.get_extra_info("socket")
        assert isinstance(to_host.transport, asyncio.Transport)
        to_host.transport.pause_reading()
        try:
            is_kept = await self._resumable.serve(request, connection.fileno())
        except asyncio.CancelledError:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            raise
        except CallError:
            to_host.transport.resume_reading()
            raise
        if is_kept:
            to_host.transport.resume_reading()
        return is_kept

    async def _write_input(
        self,
        from_host: asyncio.StreamReader,
        to_host: asyncio.StreamWriter,
        process_id: str,
        writer: str,
        **_: object,
    ) -> None:
        """Acknowledges each frame once the command has taken it, however long that takes."""
        stdin = await self._processes.find(process_id).wait_input()
        to_host.write(encode_message({"type": "position", "offset": stdin.written_by(writer)}))
        while True:
            _kind, data = await protocol.read_frame(from_host, protocol.MAX_CHUNK_BYTES)
            writing = asyncio.ensure_future(stdin.write(data, writer))
            try:
                while not (await asyncio.wait([writing], timeout=protocol.HEARTBEAT_S))[0]:
                    to_host.write(encode_message({"type": "heartbeat"}))
                    await to_host.drain()
            finally:
                writing.cancel()
            to_host.write(encode_message(OK))

    async def _resize(self, process_id: str, columns: int, rows: int, **_: object) -> Message:
        await self._processes.find(process_id).resize(columns, rows)
        return OK

    async def _pause_commands(self, is_held: bool, **_: object) -> Message:
        self._helpers.retire()  # A later call must not enter a group that is paused.
        for group in self._kernel.groups():
            group.set_paused(is_held)
        return OK

    async def _join_network(self, certificate: str, **_: object) -> Message:
        trust.join_network(certificate)
        profile.keep_path()
        variables.keep_for_other_users()
        return OK

    async def _freeze(self, **_: object) -> Message:
        # The host then makes its calls through the worker, where they wait for the save.
        for connection in self._connections:
            connection.refuse_calls()
        await self._resumable.freeze()
        if self._reader_timeout:
            self._reader_timeout.cancel()
        self._frozen = list({*self._frozen, *(process.log for process in self._processes.live())})
        for log in self._frozen:
            log.freeze()
        can_save_docker = not self._docker or await self._docker.freeze()
        await self._kernel.freeze()
        os.sync()
        if can_save_docker and self._kernel.can_save_network():
            return OK
        return {"type": "unsavable", "cause": "devices" if can_save_docker else "docker"}

    async def _resume(
        self,
        to_host: asyncio.StreamWriter,
        now_ns: int,
        entropy: str,
        hostname: str | None,
        epoch: int,
        keeps_calls: bool,
        **_: object,
    ) -> Message:
        self._kernel.set_clock(now_ns)
        # The host has cut every other connection, or it belonged to the snapshot's machine.
        for stale in self._connections:
            if stale.writer is not to_host:
                stale.task.cancel()
        self._kernel.reseed(bytes.fromhex(entropy))
        if hostname:
            set_hostname(hostname)
            self._usage.reset()
            self._processes.mark_inherited()
            self._inherited_epoch = self._outputs.epoch  # A new sandbox counts its epochs from the start.
        self._outputs.epoch = self._inherited_epoch + epoch
        for log in self._frozen:
            log.thaw()
        if self._reader_timeout:
            self._reader_timeout.cancel()
        timeout_s = 0 if hostname else _READER_RECONNECT_TIMEOUT_S
        self._reader_timeout = asyncio.get_running_loop().call_later(timeout_s, self._release_readers)
        self._kernel.thaw()
        if self._docker:
            self._docker.thaw(is_sandbox=bool(hostname or epoch))
        if keeps_calls:
            self._resumable.thaw()
        else:
            self._kernel.note_restore()
            await self._resumable.abandon()
        return OK

    def _release_readers(self) -> None:
        while self._frozen:
            self._frozen.pop().release_readers()

    async def _get_activity(self, **_: object) -> Message:
        return {
            "type": "activity",
            "idle_s": self._processes.idle_s(),
            "quiet_s": self._work.quiet_s(),
            # The worker does not see the calls on a kept connection, so it must not throttle the guest.
            "is_vacant": self._kernel.is_empty() and not any(each.is_kept for each in self._connections),
        }

    async def _get_usage(self, to_host: asyncio.StreamWriter, **_: object) -> Message:
        to_host.write(b"".join(map(encode_message, self._usage.samples())))
        return OK

    async def _set_clock(self, now_ns: int, **_: object) -> Message:
        self._kernel.set_clock(now_ns, _CLOCK_TOLERANCE_NS)
        return OK

    async def _attach(
        self,
        to_host: asyncio.StreamWriter,
        process_id: str,
        command: Message | None,
        after_id: int,
        reports_end: bool,
        **_: object,
    ) -> Message:
        if command:
            process = self._processes.start(process_id, protocol.from_message(protocol.SpawnRequest, command))
            self._work.start_sampling()
        else:
            process = self._processes.find(process_id)
        log = process.log
        with log.reading(after_id) as reader:
            to_host.write(encode_message({"type": "started", "pid": await process.wait_started()}))
            if reports_end and not log.has_event(reader):
                to_host.write(encode_message({"type": "heartbeat"}))
            while True:
                # Each stream may have a second connection, for its input.
                has_few_streams = sum(not each.is_idle for each in self._connections) <= 2 * MAX_BURSTING
                batch_bytes = BURST_BYTES if has_few_streams and self._outputs.allows_bursts else 1
                if not _send_output(log, reader, to_host, batch_bytes):
                    if process.exit:
                        return process.exit
                    try:
                        async with asyncio.timeout(protocol.HEARTBEAT_S):
                            await log.wait_event(reader)
                    except TimeoutError:
                        to_host.write(encode_message({"type": "heartbeat"}))
                await to_host.drain()

    async def _list_processes(
        self, to_host: asyncio.StreamWriter, after: str, limit: int, **_: object
    ) -> Message:
        later = [process for process in self._processes.live() if process.id > after]
        for process in later[:limit]:
            to_host.write(encode_message(process.describe()))
            await to_host.drain()
        return OK

    async def _get_process(self, process_id: str, **_: object) -> Message:
        process = self._processes.find(process_id)
        await process.wait_started()
        return process.describe()

    async def _signal(self, process_id: str, signal: int, **_: object) -> Message:
        await self._processes.find(process_id).signal(signal)
        return OK

    async def _kill(self, process_id: str, **_: object) -> Message:
        # What a command has left can outlive the agent's memory of the command.
        await (self._processes.leftovers.group_of(process_id) or self._processes.find(process_id)).kill()
        return OK


def _send_output(log: OutputLog, reader: Reader, writer: asyncio.StreamWriter, batch_bytes: int) -> bool:
    """Returns whether there was any output to send."""
    frames, size = [], 0
    while size < batch_bytes and (event := log.read_event(reader)):
        if isinstance(event, Gap):
            frames.append(encode_message({"type": "gap", "event_id": event.event_id}))
        else:
            frames.append(encode_output(event.kind, event.event_id, event.data))
        size += len(frames[-1])
    if frames:
        writer.write(b"".join(frames))
    return bool(frames)
