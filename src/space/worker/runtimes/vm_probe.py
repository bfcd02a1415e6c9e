"""Shows that a VMM can do what sandboxes need: boot, save, restore in a new process, and run a command."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from space.images import kernel
from space.linux import commands
from space.model.errors import HostError
from space.model.text import printable
from space.worker.runtimes.probes import TooSlow

# The console echoes the command, so the answer must not be a part of it.
_COMMAND, _ANSWER = b'echo "the answer is $(/busybox expr 6 + 36)"\n', b"the answer is 42"
# These steps wait for the host's disk, which says nothing about KVM.
_MIN_STEP_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 1
_TAIL_BYTES = 16 * 1024


@dataclass(frozen=True)
class Vmm:
    """A command whose standard streams are the console of a guest that has `kernel.PROBE_ARGUMENT`."""

    argv: commands.Argv
    pass_fds: Sequence[int] = ()


async def expect_restore(
    *,
    booting: Vmm,
    save: Callable[[], Awaitable[None]],
    restoring: Vmm,
    load: Callable[[], Awaitable[None]],
    boot_timeout_s: float,
) -> None:
    """`save` makes the first VMM write a snapshot, and `load` makes the second run it."""
    timeout_s = max(boot_timeout_s, _MIN_STEP_TIMEOUT_S)
    async with _running(booting) as guest:
        await guest.step("boot", guest.wait_for(kernel.PROBE_REPLY.encode()), boot_timeout_s)
        await guest.step("save a snapshot", save(), timeout_s)
    async with _running(restoring) as guest:
        await guest.step("restore from its snapshot", load(), timeout_s)
        guest.console_input.write(_COMMAND)
        await guest.step("run a command after a restore", guest.wait_for(_ANSWER), timeout_s)


class _Guest(asyncio.SubprocessProtocol):
    def __init__(self, console_input: BinaryIO) -> None:
        self.console_input = console_input
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._output = b""
        self._has_output = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output = self._output[-_TAIL_BYTES:] + data
        self._has_output.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set_result(None)

    async def wait_for(self, expected: bytes) -> None:
        while expected not in self._output:
            self._has_output.clear()
            await self._has_output.wait()

    async def step(self, what: str, work: Awaitable[None], timeout_s: float) -> None:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.ended], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
            if not task.done() and not self.ended.done():
                raise TooSlow(f"a test guest did not {what} within {timeout_s:g} s")
            if task.done():
                try:
                    return task.result()
                except (HostError, OSError) as error:
                    await asyncio.wait([self.ended], timeout=_EXIT_TIMEOUT_S)
                    if not self.ended.done():
                        raise HostError(f"a test guest did not {what}: {error}") from None
            raise HostError(f"a test guest did not {what}: {self._last_output()}")
        finally:
            task.cancel()

    def _last_output(self) -> str:
        lines = self._output.decode(errors="replace").strip().splitlines()
        panics = [line for line in lines if "Kernel panic" in line]
        return printable(" ".join(panics[:1] or lines[-2:])) or "it ended and said nothing"


@asynccontextmanager
async def _running(vmm: Vmm) -> AsyncIterator[_Guest]:
    # A real pipe, since Firecracker reads no socket, which is what asyncio gives on some Pythons.
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb", 0) as stdin, os.fdopen(write_fd, "wb", 0) as console_input:
        process, guest = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Guest(console_input),
            *vmm.argv,
            stdin=stdin,
            stderr=subprocess.STDOUT,
            pass_fds=vmm.pass_fds,
            env={"PATH": commands.PATH},
            process_group=0,
        )
        try:
            yield guest
        finally:
            # The whole group: a jailer that changes its user no longer dies with its parent.
            with suppress(ProcessLookupError):
                os.killpg(process.get_pid(), signal.SIGKILL)
            await asyncio.shield(guest.ended)
            process.close()
