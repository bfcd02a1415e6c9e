"""The commands that the agent has started, from spawn until they are forgotten."""

import asyncio
import os
import signal
import time
from collections import OrderedDict, deque
from contextlib import suppress
from itertools import takewhile

from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.background import BackgroundLog, BackgroundLogs
from space.guest.process.input import Stdin
from space.guest.process.leftovers import Leftovers, shorten
from space.guest.process.output import OutputLog, Outputs
from space.guest.process.pipes import OutputPipe, read_pipe
from space.guest.process.spawn import Spawn, SpawnedCommand
from space.guest.process.terminals import is_waiting_shell
from space.guest.protocol import CallError, FrameKind, Message, SpawnRequest
from space.guest.waiting import wait_readable

MAX_RUNNING = 512
MAX_EXITED = 512
OUTPUT_KEPT_S = 15 * 60
TRIMMED_BYTES = 64 * 1024
"""What stays of a command's output once it has been read, and the command ended that long ago."""
# Well under the 24 hours after which an idempotency key may stand for a new request.
_ONCE_KEPT_S = 12 * 3600
_MAX_FORGOTTEN = 10_000
# Lets a filter such as `> >(tee log)` finish, without waiting for a background server.
_LATE_OUTPUT_S = 0.1


class GuestProcess:
    def __init__(self, process_id: str, log: OutputLog, group: Group, is_service: bool) -> None:
        self.id = process_id
        self.log = log
        self.exit: Message | None = None
        self.ended_at = 0.0
        self.uid = 0
        self.is_service = is_service
        self.has_terminal = False
        self.is_inherited = False
        """Whether it was started in the sandbox that this one is a copy of."""
        self.background: BackgroundLog | None = None
        self.once = ""
        self.requested_at = time.time()
        self.aliases: set[str] = set()
        """The ids under which its request was repeated."""
        self._group = group
        self._started: asyncio.Future[SpawnedCommand] = asyncio.get_running_loop().create_future()
        self._listing: Message = {}
        self._input: Stdin | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._listing)

    async def wait_started(self) -> int:
        """Returns the pid. Raises CallError if the command could not be started."""
        return (await asyncio.shield(self._started)).pid

    def describe(self) -> Message:
        return {"type": "process", "process_id": self.id, "exit": self.exit, **self._listing}

    def is_unattended_terminal(self) -> bool:
        """Whether it is a shell at its prompt, and no client is attached that could type."""
        if not (self.has_terminal and self._input) or self.log.has_readers:
            return False
        pid = self._started.result().pid
        # A shell such as dash leaves line editing to the terminal, so any child of it may be its job.
        return is_waiting_shell(pid) and (self._input.edits_a_line() or self._group.members() == [pid])

    async def signal(self, number: int) -> None:
        """Signals the whole process group, as a terminal does."""
        pid = await self.wait_started()
        if self.exit:
            raise CallError("conflict", "the process has exited")
        if control := self._started.result().control:
            await control.signal(number)
        else:
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    async def kill(self) -> None:
        await self.wait_started()
        if control := self._started.result().control:
            await control.kill()
        await self._group.kill()

    async def feed(self, data: bytes) -> None:
        if self._input:
            await self._input.write(data)

    async def wait_input(self) -> Stdin:
        await self.wait_started()
        if not self._input:
            raise CallError("invalid_request", "the command was started with no standard input")
        return self._input

    async def resize(self, columns: int, rows: int) -> None:
        (await self.wait_input()).resize(columns, rows)
        self._group.notify_resize()

    def discard(self) -> None:
        self.log.discard()
        self._group.release()

    async def run(self, command: SpawnRequest, spawn: Spawn) -> list[int]:
        """Runs the command to its end, and returns the pipes that its descendants still hold."""
        try:
            child = await spawn(command, self._group)
        except CallError as error:
            self._started.set_exception(error)
            self._group.release()
            return []
        self.uid, self.has_terminal = child.uid, bool(command.terminal)
        self._listing = {
            "pid": child.pid,
            "command": shorten(command.argv),
            "cwd": child.cwd,
            "user": child.user,
            "note": command.note,
        }
        self._input = None if child.stdin_fd is None else Stdin(child.stdin_fd, child.stderr_fd is None)
        self._started.set_result(child)

        pipes = [OutputPipe(child.stdout_fd, FrameKind.STDOUT, self.log)]
        if child.stderr_fd is not None:
            pipes.append(OutputPipe(child.stderr_fd, FrameKind.STDERR, self.log))
        in_time, _ = await asyncio.wait([child.exit_status], timeout=command.timeout_s)
        if not in_time and command.spares_descendants:
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        elif not in_time:
            await self.kill()
        wait_status = await child.exit_status
        if closing := [pipe.closed for pipe in pipes if not pipe.closed.done()]:
            await asyncio.wait(closing, timeout=_LATE_OUTPUT_S)
        # All that the process wrote is in the pipes by now, so its exit cannot overtake its output.
        for pipe in (held := [pipe for pipe in pipes if not pipe.closed.done()]):
            pipe.detach()
        self.exit = self._describe_exit(wait_status, timed_out=not in_time)
        self.log.close()
        if self._input:
            self._input.close()
        self._group.release()
        return [pipe.fd for pipe in held]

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
        spawn: Spawn,
    ) -> None:
        self.leftovers = Leftovers()
        self._tasks = tasks
        self._kernel = kernel
        self._outputs = outputs
        self._background = background
        self._spawn = spawn
        self._by_id: dict[str, GuestProcess] = {}
        self._by_once: dict[str, GuestProcess] = {}
        self._forgotten: OrderedDict[int, float] = OrderedDict()
        """When each evicted process was requested, by the hash of its `once`, which takes less memory."""
        self._exited: deque[GuestProcess] = deque()
        self._untrimmed: dict[GuestProcess, None] = {}

    def start(self, process_id: str, command: SpawnRequest) -> GuestProcess:
        """Starts the command once, however often it is requested."""
        if process_id not in self._by_id:
            first = self._by_once.get(command.once)
            if first and time.time() < first.requested_at + _ONCE_KEPT_S:
                first.aliases.add(process_id)
                return first
            requested_at = self._forgotten.get(hash(command.once))
            if requested_at and time.time() < requested_at + _ONCE_KEPT_S:
                raise CallError("not_found", "no such process: it ended long ago")
            if len(self._by_id) - len(self._exited) >= MAX_RUNNING:
                raise CallError("rate_limited", f"the sandbox already runs {MAX_RUNNING} commands")
            log, group = OutputLog(self._outputs), self._kernel.new_group()
            process = self._by_id[process_id] = GuestProcess(process_id, log, group, command.is_service)
            if command.once:
                process.once, self._by_once[command.once] = command.once, process
            self._tasks.create_task(self._run(process, command, group))
        return self._by_id[process_id]

    def find(self, process_id: str) -> GuestProcess:
        if process_id not in self._by_id:
            for process in self._by_once.values():
                if process_id in process.aliases:
                    return process
            why = "it has not been attached to yet, it ended long ago, or the sandbox's agent was killed"
            raise CallError("not_found", f"no such process: {why}")
        return self._by_id[process_id]

    def started(self) -> list[GuestProcess]:
        """Returns them in the order of their ids."""
        return [process for _, process in sorted(self._by_id.items()) if process.has_started]

    def live(self) -> list[GuestProcess]:
        return [process for process in self.started() if not process.exit]

    def mark_inherited(self) -> None:
        for process in self._by_id.values():
            process.is_inherited = True

    def idle_s(self) -> float | None:
        """Seconds since the last command ended: 0 while one runs, and None if none has run.

        An unattended terminal, such as a fork's copy of one, counts as having ended when it was last used.
        """
        ends = [self._exited[-1].ended_at] if self._exited else []
        for process in self._by_id.values():
            if not process.ended_at and not process.is_service:
                if not process.is_unattended_terminal():
                    return 0
                ends.append(process.log.used_at)
        return time.monotonic() - max(ends) if ends else None

    async def _run(self, process: GuestProcess, command: SpawnRequest, group: Group) -> None:
        if pipes := await process.run(command, self._spawn):
            process.background = BackgroundLog(self._background, process.id, process.uid)
            self._tasks.create_task(_log_background(pipes, process.background))
        if process.has_started:
            self.leftovers.adopt(process.id, shorten(command.argv), group)
        process.ended_at = time.monotonic()
        self._exited.append(process)
        self._untrimmed[process] = None
        long_ago = process.ended_at - OUTPUT_KEPT_S
        for old in list(takewhile(lambda other: other.ended_at < long_ago, self._untrimmed)):
            if old.log.was_read:
                old.log.trim(TRIMMED_BYTES)
                del self._untrimmed[old]
        if len(self._exited) > MAX_EXITED:
            # A process whose output is unread stays, however old, until there are no others to evict.
            read = (other for other in self._exited if other.log.was_read and other is not process)
            self._evict(next(read, self._exited[0]))

    def _evict(self, process: GuestProcess) -> None:
        self._exited.remove(process)
        self._untrimmed.pop(process, None)
        if self._by_once.get(process.once) is process:
            del self._by_once[process.once]
            self._forgotten[hash(process.once)] = process.requested_at
            if len(self._forgotten) > _MAX_FORGOTTEN:
                self._forgotten.popitem(last=False)
        self._by_id.pop(process.id).discard()


async def _log_background(pipes: list[int], log: BackgroundLog) -> None:
    await asyncio.gather(*(_copy(fd, log) for fd in pipes))
    log.close()


async def _copy(fd: int, log: BackgroundLog) -> None:
    """Reads even past the log's limit: closing the pipe would kill a background process with SIGPIPE."""
    while True:
        await wait_readable(fd)
        with suppress(BlockingIOError):
            if not (data := read_pipe(fd)):
                os.close(fd)
                return
            log.append(data)
        await asyncio.sleep(0.01)  # The agent outranks the workload, so it must not spin for it.
