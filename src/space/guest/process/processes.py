"""The commands that the agent has started, from spawn until they are forgotten."""

import asyncio
import errno
import fcntl
import os
import signal
import time
from collections import deque
from contextlib import suppress

from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.background import BackgroundLog, BackgroundLogs
from space.guest.process.input import Stdin
from space.guest.process.output import BURST_BYTES, MAX_BURSTING, OutputLog, Outputs
from space.guest.process.spawn import SpawnedCommand, Spawner
from space.guest.protocol import MAX_CHUNK_BYTES, FrameKind, Message, Refusal
from space.guest.waiting import wait_readable

MAX_RUNNING = 512
MAX_EXITED = 512
EXITED_KEPT_S = 15 * 60
_MAX_LISTED_CHARS = 4096
# Lets a filter such as `> >(tee log)` finish, without waiting for a background server.
_LATE_OUTPUT_S = 0.1
_MAX_PIPE_BYTES = 1024 * 1024
_BURST_OVER_AFTER_S = 1


class GuestProcess:
    def __init__(self, process_id: str, command: Message, log: OutputLog, group: Group) -> None:
        self.id = process_id
        self.log = log
        self.exit: Message | None = None
        self.ended_at = 0.0
        self.uid = 0
        self.is_service = bool(command.get("is_service"))
        self._command = command
        self._group = group
        self._started: asyncio.Future[SpawnedCommand] = asyncio.get_running_loop().create_future()
        self._listing: Message = {}
        self._input: Stdin | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._listing)

    async def wait_started(self) -> int:
        """The pid. Raises Refusal if the command could not be started."""
        return (await asyncio.shield(self._started)).pid

    def describe(self) -> Message:
        return {"type": "process", "process_id": self.id, "exit": self.exit, **self._listing}

    async def signal(self, number: int) -> None:
        """To the whole process group, as a terminal does."""
        pid = await self.wait_started()
        if self.exit:
            raise Refusal("conflict", "the process has exited")
        with suppress(ProcessLookupError):
            os.killpg(pid, number)

    async def kill(self) -> None:
        await self.wait_started()
        await self._group.kill()

    async def feed(self, data: bytes) -> None:
        if self._input:
            await self._input.write(data)

    async def wait_input(self) -> Stdin:
        await self.wait_started()
        if not self._input:
            raise Refusal("invalid_request", "the command was started with no standard input")
        return self._input

    async def resize(self, columns: int, rows: int) -> None:
        (await self.wait_input()).resize(columns, rows)
        self._group.notice_resize()

    def forget(self) -> None:
        self.log.forget()
        self._group.release()

    async def run(self, spawner: Spawner) -> list[int]:
        """Runs the command to its end, and returns the pipes that its descendants still hold."""
        command, self._command = self._command, {}
        try:
            child = await spawner.spawn(command, self._group)
        except Refusal as refusal:
            self._started.set_exception(refusal)
            self._group.release()
            return []
        self.uid = child.uid
        self._listing = {
            "pid": child.pid,
            "command": _cut(command["argv"]),
            "cwd": child.cwd,
            "user": child.user,
            "note": command.get("note", ""),
        }
        self._input = None if child.stdin_fd is None else Stdin(child.stdin_fd, child.stderr_fd is None)
        self._started.set_result(child)

        pipes = {child.stdout_fd: FrameKind.STDOUT} | (
            {child.stderr_fd: FrameKind.STDERR} if child.stderr_fd else {}
        )
        async with asyncio.TaskGroup() as tasks:
            pumps = [tasks.create_task(self._pump(fd, pipes)) for fd in list(pipes)]
            in_time, _ = await asyncio.wait([child.exit_status], timeout=command["timeout_s"])
            if not in_time and command.get("spares_descendants"):
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGKILL)
            elif not in_time:
                await self._group.kill()
            wait_status = await child.exit_status
            if pipes:
                await asyncio.wait(pumps, timeout=_LATE_OUTPUT_S)
            for pump in pumps:
                pump.cancel()
        # All that the process wrote is in the pipes by now, so its exit cannot overtake its output.
        for fd, kind in pipes.items():
            self._drain(fd, kind)
        self.exit = self._describe_exit(wait_status, timed_out=not in_time)
        self.log.close()
        if self._input:
            self._input.close()
        self._group.release()
        return list(pipes)

    async def _pump(self, fd: int, pipes: dict[int, FrameKind]) -> None:
        os.set_blocking(fd, False)
        try:
            while True:
                await self.log.wait_room()
                try:
                    if not self._move(fd, pipes[fd]):
                        break
                except BlockingIOError:
                    await self._wait_output(fd)
                else:
                    await asyncio.sleep(0)
        finally:
            self.log.outputs.bursting.discard(fd)
        del pipes[fd]
        os.close(fd)

    async def _wait_output(self, fd: int) -> None:
        """A pipe that has gone quiet gives its place among the bursting to the next flood."""
        bursting = self.log.outputs.bursting
        try:
            async with asyncio.timeout(_BURST_OVER_AFTER_S if fd in bursting else None):
                await wait_readable(fd)
        except TimeoutError:
            bursting.discard(fd)
            _resize_pipe(fd, MAX_CHUNK_BYTES)

    def _move(self, fd: int, kind: FrameKind) -> bool:
        """From the pipe to the log. False at its end."""
        bursting, may_burst = self.log.outputs.bursting, self.log.outputs.allows_bursts
        data = _read(fd, BURST_BYTES if may_burst and fd in bursting else MAX_CHUNK_BYTES)
        for start in range(0, len(data), MAX_CHUNK_BYTES):
            self.log.append(kind, data[start : start + MAX_CHUNK_BYTES])
        if may_burst and len(data) == MAX_CHUNK_BYTES and fd not in bursting and len(bursting) < MAX_BURSTING:
            bursting.add(fd)
            _resize_pipe(fd, BURST_BYTES)
        return bool(data)

    def _drain(self, fd: int, kind: FrameKind) -> None:
        room = _MAX_PIPE_BYTES
        with suppress(BlockingIOError):
            while room > 0 and (data := _read(fd)):
                self.log.append(kind, data)
                room -= len(data)

    def _describe_exit(self, wait_status: int, timed_out: bool) -> Message:
        code = os.waitstatus_to_exitcode(wait_status)
        exit_code = code if code >= 0 else 128 - code
        # By the code, since a shell reports its child's death that way.
        killed = exit_code == 128 + signal.SIGKILL
        return {
            "type": "exit",
            "exit_code": exit_code,
            "status": "timed_out" if timed_out else "signaled" if code < 0 else "exited",
            "signal": -code if code < 0 else None,
            "out_of_memory": killed and not timed_out and self._group.ran_out_of_memory(),
            "ended_at": time.time(),
        }


class Processes:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        kernel: GuestKernel,
        outputs: Outputs,
        background: BackgroundLogs,
        spawner: Spawner,
    ) -> None:
        self._tasks = tasks
        self._kernel = kernel
        self._outputs = outputs
        self._background = background
        self._spawner = spawner
        self._known: dict[str, GuestProcess] = {}
        self._exited: deque[GuestProcess] = deque()

    def start(self, process_id: str, command: Message) -> GuestProcess:
        """Starts it once, however often it is asked."""
        if process_id not in self._known:
            if len(self._known) - len(self._exited) >= MAX_RUNNING:
                raise Refusal("rate_limited", f"the sandbox already runs {MAX_RUNNING} commands")
            process = GuestProcess(process_id, command, OutputLog(self._outputs), self._kernel.new_group())
            self._known[process_id] = process
            self._tasks.create_task(self._run(process))
        return self._known[process_id]

    def find(self, process_id: str) -> GuestProcess:
        if process_id not in self._known:
            why = "it has not been attached to yet, it ended long ago, or the sandbox's agent was killed"
            raise Refusal("not_found", f"no such process: {why}")
        return self._known[process_id]

    def live(self) -> list[GuestProcess]:
        return [
            process for _, process in sorted(self._known.items()) if process.has_started and not process.exit
        ]

    def idle_s(self) -> float | None:
        """Since the last command ended: 0 while one runs, and None if none has."""
        if any(not process.ended_at and not process.is_service for process in self._known.values()):
            return 0
        return time.monotonic() - self._exited[-1].ended_at if self._exited else None

    async def _run(self, process: GuestProcess) -> None:
        if pipes := await process.run(self._spawner):
            self._tasks.create_task(_keep(pipes, BackgroundLog(self._background, process.id, process.uid)))
        process.ended_at = time.monotonic()
        self._exited.append(process)
        # One that nobody has read to its end stays, however old, until there are no others to forget.
        for read in [each for each in self._exited if each.log.was_read and each is not process]:
            if len(self._exited) <= MAX_EXITED and read.ended_at >= process.ended_at - EXITED_KEPT_S:
                break
            self._forget(read)
        if len(self._exited) > MAX_EXITED:
            self._forget(self._exited[0])

    def _forget(self, process: GuestProcess) -> None:
        self._exited.remove(process)
        self._known.pop(process.id).forget()


async def _keep(pipes: list[int], log: BackgroundLog) -> None:
    await asyncio.gather(*(_copy(fd, log) for fd in pipes))
    log.close()


async def _copy(fd: int, log: BackgroundLog) -> None:
    """Even past the log's limit: closing the pipe would end a background process with SIGPIPE."""
    while True:
        await wait_readable(fd)
        with suppress(BlockingIOError):
            if not (data := _read(fd)):
                os.close(fd)
                return
            log.append(data)
        await asyncio.sleep(0.01)  # The agent outranks the workload, so it must not spin for it.


def _read(fd: int, most: int = MAX_CHUNK_BYTES) -> bytes:
    try:
        return os.read(fd, most)
    except OSError as error:
        if error.errno != errno.EIO:  # Which is how a terminal ends.
            raise
        return b""


def _resize_pipe(fd: int, size: int) -> None:
    """Unless its writer has asked for more than a burst, or it is a terminal, or it holds more already."""
    with suppress(OSError):
        if fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) <= BURST_BYTES:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)


def _cut(argv: list[str]) -> list[str]:
    kept: list[str] = []
    room = _MAX_LISTED_CHARS
    for argument in argv:
        if len(argument) >= room:
            return [*kept, argument[:room] + "..."]
        kept.append(argument)
        room -= len(argument) + 1
    return kept
