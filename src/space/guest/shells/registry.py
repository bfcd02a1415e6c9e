"""A guest's shells by name, and the host's calls that open, list and close them."""

import asyncio
import os
from collections import defaultdict
from pathlib import Path

from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process.spawn import SpawnedCommand, Spawner
from space.guest.protocol import (
    MAX_ENDED_SHELLS,
    MAX_SHELLS,
    OK,
    CallError,
    Message,
    SpawnRequest,
    encode_message,
    from_message,
)
from space.guest.shells.call import ShellCall
from space.guest.shells.shell import Shell

# In memory, so a shell works on a full disk, and no export or later boot has its files.
DIRECTORY = Path("/dev/.space-shells")


class Shells:
    def __init__(
        self, tasks: asyncio.TaskGroup, kernel: GuestKernel, spawner: Spawner, directory: Path = DIRECTORY
    ) -> None:
        self._tasks = tasks
        self._kernel = kernel
        self._spawner = spawner
        self._directory = directory
        self._by_name: dict[str, Shell] = {}
        self._openings: dict[str, tuple[str, asyncio.Future[CallError | None]]] = {}
        """The request that opens each name, or has opened it, and how that ended."""
        self._calls: defaultdict[Shell, list[ShellCall]] = defaultdict(list)

    async def open(self, name: str, options: Message, once: str, **_: object) -> Message:
        """A repeat has the same `once`, and gets the same shell."""
        earlier, opened = self._openings.get(name, ("", None))
        if not opened or earlier != once:
            if self._is_open(name):
                raise CallError("conflict", f"a shell named {name!r} is already open; use it, or close it")
            if sum(map(self._is_open, self._openings)) >= MAX_SHELLS:
                raise CallError("failed_precondition", f"the sandbox has {MAX_SHELLS} shells open; close one")
            request, home = from_message(SpawnRequest, options), self._kernel.new_group()
            self._by_name.pop(name, None)
            opened = asyncio.get_running_loop().create_future()
            self._openings[name] = once, opened
            # In a task of its own, which a save that cuts the connection does not cancel.
            self._tasks.create_task(self._keep(name, request, home, opened))
        if error := await asyncio.shield(opened):
            raise error
        return self._find(name).describe()

    async def list(self, to_host: asyncio.StreamWriter, **_: object) -> Message:
        to_host.write(b"".join(encode_message(shell.describe()) for shell in self._by_name.values()))
        return OK

    async def close(self, name: str, **_: object) -> Message:
        """The shell stays listed as ended, so that a later call learns why, and a repeat succeeds."""
        shell = self._find(name)
        shell.ending = shell.ending or "it was closed"
        await asyncio.shield(self._tasks.create_task(self._close(shell)))
        return OK

    async def spawn(self, command: SpawnRequest, group: Group) -> SpawnedCommand:
        """Starts a command in the shell that it names, or else as a process of its own."""
        if not command.shell:
            return await self._spawner.spawn(command, group)
        if (shell := self._find(command.shell)).ending:
            raise CallError("failed_precondition", shell.refusal())
        try:
            call = ShellCall(shell, command.argv[-1], group, command.stdin)
        except OSError as error:
            raise CallError("rate_limited", f"the shell cannot take a command: {error.strerror}") from None
        self._calls[shell].append(call)
        call.exit_status.add_done_callback(lambda _: self._calls[shell].remove(call))
        self._tasks.create_task(call.run())
        return shell.child._replace(
            stdin_fd=call.fifos.stdin_fd,
            stdout_fd=call.fifos.stdout_fd,
            stderr_fd=call.fifos.stderr_fd,
            cwd=shell.working_directory(),
            exit_status=call.exit_status,
            control=call,
        )

    def _find(self, name: str) -> Shell:
        if name not in self._by_name:
            why = "none was opened, or it was lost in a rollback or when the sandbox stopped"
            raise CallError("not_found", f"the sandbox has no shell {name!r}: {why}; open a new shell")
        return self._by_name[name]

    def _is_open(self, name: str) -> bool:
        return name in self._openings and not (name in self._by_name and self._by_name[name].ending)

    async def _keep(
        self, name: str, options: SpawnRequest, home: Group, opened: "asyncio.Future[CallError | None]"
    ) -> None:
        """Owns a shell from its start to its end."""
        shell = None
        try:
            shell = await Shell.spawn(
                name, options, self._spawner, home, self._directory / os.urandom(4).hex()
            )
            await shell.load_hooks()
        except (CallError, OSError) as error:
            del self._openings[name]
            failure = CallError("failed_precondition", f"the shell did not start: {error}")
            opened.set_result(error if isinstance(error, CallError) else failure)
            if not shell:
                home.release()
                return
            await shell.kill("it did not start")
        else:
            self._by_name[name] = shell
            opened.set_result(None)
        await shell.wait()
        while self._calls[shell]:
            await asyncio.wait([self._calls[shell][-1].exit_status])
        del self._calls[shell]
        await shell.clean_up()
        for ended in [each for each in self._by_name.values() if each.ending][:-MAX_ENDED_SHELLS]:
            del self._by_name[ended.name], self._openings[ended.name]

    async def _close(self, shell: Shell) -> None:
        await asyncio.gather(*(call.kill() for call in self._calls.get(shell, ())))
        await shell.close()
