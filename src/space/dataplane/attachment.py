"""Attaches to a session's process, starting it if this is the first attach."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from space.control import sessions
from space.control.plane import ControlPlane
from space.control.sandboxes import Sandbox
from space.control.sessions import Session
from space.model import limits
from space.model.errors import NotReady, ServiceUnavailable
from space.model.lifecycle import State
from space.rpc.agent import Attachment, Command
from space.rpc.replies import Exit, Gap, Output


@dataclass(frozen=True)
class Target:
    """A session that the caller has been found to have a right to."""

    plane: ControlPlane
    sandbox: Sandbox
    session: Session

    @asynccontextmanager
    async def attach(self, after_id: int = 0) -> AsyncIterator[Attachment]:
        sandbox = await self.plane.settled(self.sandbox, limits.DEFAULT_WAIT_S)
        if sandbox.state == State.CREATING:
            raise NotReady("the sandbox is still being created")
        sandbox.require(State.RUNNING)
        command = Command(**self.session.command) if self.session.command else None
        async with self.plane.substrate.agent(sandbox.id).attach(
            self.session.id, command, after_id
        ) as attachment:
            if command:
                # If this is lost, the agent still refuses to start a process that it knows.
                with suppress(ServiceUnavailable):
                    async with self.plane.database.connection() as connection:
                        await sessions.mark_open(connection, self.session.id)
            yield attachment

    async def close(self) -> None:
        """Lets the session expire, now that its process has ended."""
        with suppress(ServiceUnavailable):
            async with self.plane.database.connection() as connection:
                await sessions.mark_closed(connection, self.session.id)


@dataclass(frozen=True)
class Collected:
    exit: Exit
    stdout: bytes
    stderr: bytes
    truncated: bool


async def collect(target: Target) -> Collected:
    """Runs the command to its end, keeping the start of each stream."""
    kept = {"stdout": bytearray(), "stderr": bytearray()}
    truncated = False
    async with target.attach() as attachment:
        while not isinstance(event := await attachment.next(), Exit):
            if isinstance(event, Output):
                room = limits.MAX_COLLECTED_BYTES - len(kept[event.stream])
                kept[event.stream] += event.data[:room]
                truncated |= len(event.data) > room
            truncated |= isinstance(event, Gap)
    await target.close()
    return Collected(event, bytes(kept["stdout"]), bytes(kept["stderr"]), truncated)
