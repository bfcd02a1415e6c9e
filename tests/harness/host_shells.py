"""The agent's shells and commands on this host, without root. Only cgroups and users are left out."""

import asyncio
import os
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import NamedTuple

from space.guest.kernels.interface import signal_all
from space.guest.process.background import BackgroundLogs
from space.guest.process.output import Outputs
from space.guest.process.processes import Processes
from space.guest.process.spawn import SpawnedCommand
from space.guest.process.spool import Spools
from space.guest.protocol import FrameKind, SpawnRequest, under_bash
from space.guest.shells.registry import Shells


class Outcome(NamedTuple):
    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    status: str = "exited"


def in_session(session):
    found = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
        with suppress(OSError):
            if os.getsid(pid) == session and b") Z " not in Path(f"/proc/{pid}/stat").read_bytes():
                found.add(pid)
    return found


class SessionGroup:
    """Stands for a cgroup: it has what a shell starts between `adopt` and the next group's `adopt`."""

    def __init__(self, name, current):
        self.name, self._current = name, current
        self._shell, self._earlier, self._left = None, set(), set()

    def adopt(self, pid):
        if last := self._current.get(pid):
            last._left, last._shell = set(last.members()) - {pid}, None
        self._current[pid], self._shell, self._earlier = self, pid, in_session(pid) - {pid}

    def members(self):
        return list(in_session(self._shell) - self._earlier if self._shell else self._left)

    async def kill(self):
        signal_all(self.members(), signal.SIGKILL)
        self._left = set()

    def ran_out_of_memory(self):
        return False

    def release(self):
        pass


class HostShells:
    def __init__(self, tasks, directory):
        self.directory, self.children = directory, []
        self._numbers, self._current = count(), {}
        self.shells = Shells(tasks, self, self, directory / "shells")
        (directory / "logs").mkdir()
        background = BackgroundLogs(Spools(), directory / "logs")
        self.processes = Processes(tasks, self, Outputs(2**26), background, self.shells.spawn)

    def new_group(self):
        return SessionGroup(str(next(self._numbers)), self._current)

    async def spawn(self, command, group):
        (child_in, stdin), (stdout, child_out), (stderr, child_err) = os.pipe(), os.pipe(), os.pipe()
        child = subprocess.Popen(  # noqa: ASYNC220
            ["env", "--default-signal", *command.argv],
            stdin=child_in,
            stdout=child_out,
            stderr=child_err,
            cwd=self.directory,
            env={"PATH": "/usr/bin:/bin", "HOME": str(self.directory)} | command.env,
            start_new_session=True,
        )
        for fd in (child_in, child_out, child_err):
            os.close(fd)
        self.children.append(child)

        def wait():
            code = child.wait()
            return code << 8 if code >= 0 else -code

        exited = asyncio.get_running_loop().run_in_executor(None, wait)
        return SpawnedCommand(child.pid, stdin, stdout, stderr, "/", "me", os.getuid(), exited)

    async def open(self, name="main", once=None, **env):
        options = asdict(SpawnRequest([], env, None, "me", None))
        return await self.shells.open(name, options, once or os.urandom(8).hex())

    def start(self, text, *, timeout_s=None, stdin=False, shell="main"):
        command = SpawnRequest(under_bash(text), {}, None, "me", timeout_s, stdin, shell=shell)
        return self.processes.start(f"proc_{next(self._numbers):04}", command)

    async def run(self, text, **options):
        return await outcome(self.start(text, **options))

    async def start_until_output(self, text, **options):
        process = self.start(text, **options)
        await process.log.wait_closed(or_beyond=0)
        return process


async def outcome(process):
    await process.wait_started()
    await process.log.wait_closed()
    pieces = list(process.log.pieces_from(0))
    stdout, stderr = (
        b"".join(data for each, _, data in pieces if each is kind)
        for kind in (FrameKind.STDOUT, FrameKind.STDERR)
    )
    return Outcome(process.exit["exit_code"], stdout, stderr, process.exit["status"])


@asynccontextmanager
async def host_shells(directory, timeout_s):
    async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as tasks:
        host = HostShells(tasks, directory)
        try:
            yield host
        finally:
            for child in host.children:
                while members := in_session(child.pid):
                    signal_all(members, signal.SIGKILL)
