"""Answers the host: one connection for each call or stream."""

import asyncio
import json
import os
import socket
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.guest import profile, protocol, trust, tunnels
from space.guest.fs import operations
from space.guest.fs.collectors import Collectors
from space.guest.fs.resumption import ResumableCalls
from space.guest.hostname import set_hostname
from space.guest.kernels.gvisor import GvisorKernel
from space.guest.kernels.interface import CGROUPS, GuestKernel, memory_bytes
from space.guest.kernels.linux import LinuxKernel
from space.guest.process import spool
from space.guest.process.activity import WorkDetector
from space.guest.process.background import BackgroundLogs
from space.guest.process.output import BURST_BYTES, MAX_BURSTING, Gap, OutputLog, Outputs, Reader
from space.guest.process.processes import Processes
from space.guest.process.spawn import Spawner
from space.guest.protocol import OK, Message, Refusal, encode_message, encode_output
from space.guest.usage import UsageSampler

_MAX_OUTPUT_BUDGET_BYTES = 64 * 1024 * 1024
# Below this, a step would mostly add the call's own delay to the clock.
_CLOCK_TOLERANCE_NS = 500_000_000
_READERS_RETURN_WITHIN_S = 10

Call = Callable[[Message, asyncio.StreamWriter], Awaitable[Message]]
Conversation = Callable[[Message, asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Agent:
    def __init__(self, tasks: asyncio.TaskGroup) -> None:
        budget_bytes = min(memory_bytes("MemTotal") // 12, _MAX_OUTPUT_BUDGET_BYTES)
        self._outputs = Outputs(budget_bytes, spools := spool.Spools())
        has_cgroup_v2 = (CGROUPS / "cgroup.controllers").exists()
        self._kernel: GuestKernel = (
            LinuxKernel(self._outputs.budget_bytes) if has_cgroup_v2 else GvisorKernel(tasks)
        )
        spawner = Spawner()
        self._processes = Processes(tasks, self._kernel, self._outputs, BackgroundLogs(spools), spawner)
        self._work = WorkDetector(self._kernel.is_vacant)
        self._errands = operations.FileOperations(self._kernel, spawner)
        self._resumable = ResumableCalls(self._errands)
        collectors, self._usage = Collectors(self._errands), UsageSampler()
        self._connections: dict[asyncio.StreamWriter, asyncio.Task[None] | None] = {}
        self._frozen: list[OutputLog] = []
        self._patience: asyncio.TimerHandle | None = None
        self._inherited_epoch = 0
        self._calls: dict[str, Call] = {
            "join": self._join,
            "freeze": self._freeze,
            "resume": self._resume,
            "clock": self._clock,
            "activity": self._activity,
            "attach": self._attach,
            "list": self._list,
            "get": self._get,
            "signal": self._signal,
            "kill": self._kill,
            "resize": self._resize,
            "hold": self._hold,
            "usage": self._report_usage,
            "open_collector": collectors.open,
            "take_collected": collectors.take,
            "close_collector": collectors.close,
        }
        # These read the connection themselves.
        self._conversations: dict[str, Conversation] = {
            "input": self._input,
            "tunnel": tunnels.tunnel,
            **dict.fromkeys(operations.CALLS, self._errand),
        }

    async def end_orphans(self) -> None:
        """An earlier agent's commands: nobody could read them, stop them or time them out."""
        for group in self._kernel.groups():
            await group.kill()
            group.release()
        spool.remove_leftovers()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("peername")
        if not peer or peer[0] != protocol.HOST_ADDRESS:
            writer.transport.abort()
            return
        self._connections[writer] = asyncio.current_task()
        try:
            with suppress(OSError, EOFError, protocol.ProtocolError):
                # A short frame must not wait for the last one's acknowledgement. gVisor's sockets do not
                # inherit this from their listener.
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _, payload = await protocol.read_frame(reader, protocol.MAX_REQUEST_BYTES)
                request = json.loads(payload)
                if request["version"] <= protocol.VERSION and request["call"] in self._conversations:
                    await self._converse(request, reader, writer)
                    return
                async with asyncio.TaskGroup() as tasks:
                    listening = tasks.create_task(self._listen(request, reader))
                    answer = tasks.create_task(self._answer(request, writer, listening.cancel))
                    listening.add_done_callback(lambda _: answer.cancel())
        finally:
            del self._connections[writer]
            writer.transport.abort()

    async def _listen(self, request: Message, reader: asyncio.StreamReader) -> None:
        """Until the host hangs up, which it does when it has heard enough."""
        with suppress(OSError, EOFError, protocol.ProtocolError, Refusal):
            while True:
                _, data = await protocol.read_frame(reader, protocol.MAX_CHUNK_BYTES)
                await self._processes.find(request.get("process_id", "")).feed(data)

    async def _answer(
        self, request: Message, writer: asyncio.StreamWriter, on_hang_up: Callable[[], object]
    ) -> None:
        try:
            if request["version"] > protocol.VERSION or request["call"] not in self._calls:
                raise Refusal("unsupported", f"this sandbox's agent (protocol {protocol.VERSION}) is too old")
            reply = await self._calls[request["call"]](request, writer)
        except Refusal as refusal:
            reply = refusal.reply
        except ConnectionError:
            on_hang_up()  # The listener cannot notice while a command keeps its input waiting.
            return
        except Exception as error:  # noqa: BLE001 - One broken call must not end every command's stream.
            traceback.print_exc()
            reply = Refusal("internal", f"the agent failed: {error}").reply
        writer.write(encode_message(reply))

    async def _converse(
        self, request: Message, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            await self._conversations[request["call"]](request, reader, writer)
        except Refusal as refusal:
            writer.write(encode_message(refusal.reply))
            await reader.read(1)

    async def _errand(
        self, request: Message, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if self._resumable.is_frozen and "call_id" in request:
            await reader.read(1)  # The host hangs up, and asks again after the save.
            return
        # The host sends no more until the errand has answered, so none of it is in the reader.
        connection = writer.get_extra_info("socket")
        assert isinstance(writer.transport, asyncio.Transport)
        writer.transport.pause_reading()
        try:
            run = self._resumable.serve if "call_id" in request else self._errands.run
            await run(request, connection.fileno())
        except asyncio.CancelledError:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            raise
        except Refusal:
            writer.transport.resume_reading()
            raise

    async def _input(
        self, request: Message, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Each frame is answered once the command has taken it, however long that is."""
        taker = await self._processes.find(request["process_id"]).wait_input()
        writer.write(encode_message({"type": "position", "offset": taker.written_by(request["writer"])}))
        while True:
            _, data = await protocol.read_frame(reader, protocol.MAX_CHUNK_BYTES)
            writing = asyncio.ensure_future(taker.write(data, request["writer"]))
            try:
                while not (await asyncio.wait([writing], timeout=protocol.HEARTBEAT_S))[0]:
                    writer.write(encode_message({"type": "heartbeat"}))
                    await writer.drain()
            finally:
                writing.cancel()
            writer.write(encode_message(OK))

    async def _resize(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        await self._processes.find(request["process_id"]).resize(request["columns"], request["rows"])
        return OK

    async def _hold(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        for group in self._kernel.groups():
            group.hold(request["is_held"])
        return OK

    async def _join(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        trust.join_network(request["certificate"])
        profile.keep_path()
        return OK

    async def _freeze(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        await self._resumable.freeze()
        if self._patience:
            self._patience.cancel()
        self._frozen = list({*self._frozen, *(process.log for process in self._processes.live())})
        for log in self._frozen:
            log.freeze()
        await self._kernel.freeze()
        os.sync()
        return OK

    async def _resume(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        self._kernel.set_clock(request["now_ns"])
        # The host has cut each, or it was lost with the machine that the snapshot came from.
        for stale, serving in self._connections.items():
            if serving and stale is not writer:
                serving.cancel()
        self._kernel.reseed(bytes.fromhex(request["entropy"]))
        if request["hostname"]:
            set_hostname(request["hostname"])
            self._usage.forget()
            self._inherited_epoch = self._outputs.epoch  # A new sandbox counts its epochs from the start.
        self._outputs.epoch = self._inherited_epoch + request["epoch"]
        for log in self._frozen:
            log.thaw()
        if self._patience:
            self._patience.cancel()
        patience_s = 0 if request["hostname"] else _READERS_RETURN_WITHIN_S
        self._patience = asyncio.get_running_loop().call_later(patience_s, self._stop_waiting)
        self._kernel.thaw()
        if request.get("keeps_calls"):
            self._resumable.thaw()
        else:
            await self._resumable.abandon()
        return OK

    def _stop_waiting(self) -> None:
        while self._frozen:
            self._frozen.pop().stop_waiting()

    async def _activity(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        return {
            "type": "activity",
            "idle_s": self._processes.idle_s(),
            "quiet_s": self._work.quiet_s(),
            "is_vacant": self._kernel.is_vacant(),
        }

    async def _report_usage(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        writer.write(b"".join(map(encode_message, self._usage.samples())))
        return OK

    async def _clock(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        self._kernel.set_clock(request["now_ns"], _CLOCK_TOLERANCE_NS)
        return OK

    async def _attach(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        if request["command"]:
            process = self._processes.start(request["process_id"], request["command"])
            self._work.expect()
        else:
            process = self._processes.find(request["process_id"])
        log = process.log
        with log.reading(request["after_id"]) as reader:
            writer.write(encode_message({"type": "started", "pid": await process.wait_started()}))
            if request.get("reports_end") and not log.has_event(reader):
                writer.write(encode_message({"type": "heartbeat"}))
            while True:
                # The host may have an input's connection beside each stream's.
                is_quiet = len(self._connections) <= 2 * MAX_BURSTING
                most = BURST_BYTES if is_quiet and self._outputs.allows_bursts else 1
                if not _send_output(log, reader, writer, most):
                    if process.exit:
                        return process.exit
                    try:
                        async with asyncio.timeout(protocol.HEARTBEAT_S):
                            await log.wait_event(reader)
                    except TimeoutError:
                        writer.write(encode_message({"type": "heartbeat"}))
                await writer.drain()

    async def _list(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        later = [process for process in self._processes.live() if process.id > request["after"]]
        for process in later[: request["limit"]]:
            writer.write(encode_message(process.describe()))
            await writer.drain()
        return OK

    async def _get(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        process = self._processes.find(request["process_id"])
        await process.wait_started()
        return process.describe()

    async def _signal(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        await self._processes.find(request["process_id"]).signal(request["signal"])
        return OK

    async def _kill(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        await self._processes.find(request["process_id"]).kill()
        return OK


def _send_output(log: OutputLog, reader: Reader, writer: asyncio.StreamWriter, enough_bytes: int) -> bool:
    """Whether there was any."""
    frames = bytearray()
    while len(frames) < enough_bytes and (event := log.take(reader)):
        if isinstance(event, Gap):
            frames += encode_message({"type": "gap", "event_id": event.event_id})
        else:
            frames += encode_output(event.kind, event.event_id, event.data)
    if has_any := bool(frames):
        writer.write(frames)
    return has_any
