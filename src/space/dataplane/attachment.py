"""Attaches to a session's process, starting it if this is the first attach."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from space.control import sessions
from space.control.plane import ControlPlane
from space.control.sandboxes import Sandbox
from space.control.sessions import Session
from space.model import limits
from space.model.errors import InvalidRequest, NotReady, ServiceUnavailable
from space.model.lifecycle import State
from space.rpc.agent import Attachment, Command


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
        async with AsyncExitStack() as stack:
            agent = self.plane.substrate.agent(sandbox.id)
            try:
                attachment = await stack.enter_async_context(agent.attach(self.session.id, command, after_id))
            except InvalidRequest:
                await self.close()  # It will never run, and its variables may be secrets.
                raise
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
