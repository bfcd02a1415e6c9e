"""Follows a session's process, starting it if this is the first attach."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn
from uuid import UUID

from space.control.db import sessions
from space.control.fleet import not_running
from space.control.plane import ControlPlane
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import SessionRecord
from space.control.services import guest_access
from space.dataplane.disconnect import wait_revoked
from space.dataplane.schemas import ReconnectReason
from space.guest.protocol import HEARTBEAT_S
from space.model.errors import Conflict, InvalidRequest, NotFound, ServiceUnavailable
from space.model.idle import Source
from space.model.lifecycle import DORMANT, RISING, State
from space.rpc.agent.calls import Interrupted
from space.rpc.agent.client import Attachment, CommandSpec
from space.rpc.agent.replies import Gap, KeepAlive, OutputEvent, ProcessExit

_RETRY_AFTER_S = 0.25


@dataclass(frozen=True)
class Attached:
    pid: int
    generation: int


@dataclass(frozen=True)
class Detached:
    generation: int
    reason: ReconnectReason


@dataclass(frozen=True)
class PastEnd:
    """The reader asked to go on after an event that the process has not come to."""


Event = Attached | Detached | PastEnd | OutputEvent | Gap | KeepAlive | ProcessExit


@dataclass
class AttachTarget:
    """A session that the caller is authorized to attach to."""

    plane: ControlPlane
    sandbox: SandboxRecord
    session: SessionRecord
    has_input: bool = False
    """Whether the client can send any. If not, a command that it starts sees the end of its input."""
    key_id: UUID | None = None
    """That got the token which opened it."""

    async def follow(self, after_id: int = 0, *, checks_cursor: bool = False) -> AsyncGenerator[Event]:
        """From Attached to Exit. Once attached, it waits out a pause or a suspension, and wakes nothing.

        No agent says where its output ends. So `checks_cursor` asks for the event `after_id` once more:
        if the first thing to come is neither that nor a later one, the output ends before it.
        """
        command = self.session.command
        if command and not self.has_input:
            if command.terminal:
                raise InvalidRequest("a command with a terminal must be started by WebSocket", field="pty")
            command = replace(command, stdin=False)
        source = Source.COMMAND if command else Source.ACCESS
        self.sandbox = await guest_access.running(self.plane, self.sandbox, source)
        has_attached, is_attached, must_check = False, False, checks_cursor and after_id > 0
        if is_early := bool(must_check and command):  # It has not even started.
            after_id, must_check = 0, False
        while True:
            try:
                async with self._attach(command, after_id, must_check) as attachment:
                    command, has_attached, is_attached, is_first = None, True, True, True
                    yield Attached(attachment.pid, self.sandbox.generation)
                    if is_early:
                        is_early = False
                        yield PastEnd()
                    while True:
                        event = await attachment.next()
                        event_id = event.event_id if isinstance(event, OutputEvent | Gap) else None
                        is_repeat = must_check and is_first and event_id == after_id
                        if must_check and is_first and (event_id or 0) < after_id:
                            yield PastEnd()
                        is_first = False
                        if event_id is not None:
                            after_id, must_check = event_id, False
                        if not is_repeat:
                            yield event
            except Interrupted:
                if is_attached:
                    is_attached = False
                    yield Detached(self.sandbox.generation, "route_generation_changed")
            except NotFound:
                if not has_attached:
                    raise
                await self.close()
                raise NotFound(
                    "the sandbox was rolled back to before this command, or started anew"
                ) from None
            except ServiceUnavailable:
                if not has_attached:
                    raise
                if is_attached:
                    is_attached = False
                    yield Detached(self.sandbox.generation, "worker_unavailable")
                await asyncio.sleep(_RETRY_AFTER_S)
            except Conflict:
                # It has no machine: that is its end, unless an operation has come between.
                generation = self.sandbox.generation
                await self._reread()
                if self.sandbox.generation == generation or self.sandbox.desired_state == State.DELETED:
                    raise
            if not has_attached:
                self.sandbox = await guest_access.running(
                    self.plane, await self.plane.reread(self.sandbox), source
                )
                continue
            async with aclosing(self.wait_running()) as beats:
                async for beat in beats:
                    yield beat

    async def wait_revoked(self) -> NoReturn:
        check = partial(sessions.require_unrevoked, session_id=self.session.id, key_id=self.key_id)
        await wait_revoked(self.plane, self.session.id, check)

    async def close(self) -> None:
        """Lets the session expire, now that its process has ended."""
        with suppress(ServiceUnavailable):
            async with self.plane.database.connection() as connection:
                await sessions.mark_closed(connection, self.session.id)

    @asynccontextmanager
    async def _attach(
        self, command: CommandSpec | None, after_id: int, checks: bool
    ) -> AsyncIterator[Attachment]:
        async with AsyncExitStack() as stack:
            stack.enter_context(self.plane.activity.streaming(self.sandbox.id))
            agent = self.plane.fleet.agent(self.sandbox.id)
            try:
                attachment = await stack.enter_async_context(
                    agent.attach(self.session.process_id, command, after_id - checks, reports_end=checks)
                )
            except InvalidRequest:
                await self.close()  # It will never run, and its variables may be secrets.
                raise
            if command:
                # If this is lost, the agent still refuses to start a process that it knows.
                with suppress(ServiceUnavailable):
                    async with self.plane.database.connection() as connection:
                        await sessions.mark_open(connection, self.session.id)
            yield attachment

    async def wait_running(self) -> AsyncGenerator[KeepAlive]:
        with self.plane.notifications.subscribe(self.sandbox.id) as subscription:
            while True:
                yield KeepAlive(type="heartbeat")
                await self._reread()
                self.sandbox.require(State.RUNNING, *RISING, *DORMANT)
                if self.sandbox.state == State.RUNNING:
                    return
                await subscription.wait(HEARTBEAT_S)

    async def _reread(self) -> None:
        try:
            with suppress(ServiceUnavailable):
                self.sandbox = await self.plane.reread(self.sandbox)
        except NotFound:
            raise not_running("the sandbox was deleted") from None
