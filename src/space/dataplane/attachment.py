"""Follows a session's process, starting it if this is the first attach."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from space.control.fleet import not_running
from space.control.records.callers import Principal
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import SessionRecord, SessionState
from space.control.services.guests import GuestService
from space.control.services.sessions import SessionService
from space.dataplane.schemas import ReconnectReason
from space.guest.protocol import HEARTBEAT_S
from space.model.errors import Conflict, InvalidRequest, NotFound, ServiceUnavailable
from space.model.idle import ActivitySource
from space.model.lifecycle import DORMANT, STARTING_STATES, State
from space.rpc.agent.calls import AgentTooOld, Interrupted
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
    """The client asked to resume after an event that the process has not produced."""


Event = Attached | Detached | PastEnd | OutputEvent | Gap | KeepAlive | ProcessExit


@dataclass
class AttachTarget:
    """A session that the caller is authorized to attach to."""

    guests: GuestService
    sessions: SessionService
    sandbox: SandboxRecord
    session: SessionRecord
    has_input: bool = False
    """Whether the client can send input. If not, a command that it starts reads EOF."""
    principal: Principal | None = None
    """Whom the attachment token was issued to."""
    is_stored: bool = True
    """Whether the session has a row in the database."""

    async def follow(self, after_id: int = 0, *, checks_cursor: bool = False) -> AsyncGenerator[Event]:
        """Yields events from Attached to ProcessExit. Once attached, it waits out a pause or a suspension.

        The agent does not say where its output ends. So `checks_cursor` asks for the event `after_id` again:
        if the first event is neither that nor a later one, the output ends before it.
        """
        command = self.session.command
        if command and not self.has_input:
            if command.terminal:
                raise InvalidRequest("a command with a terminal must be started by WebSocket", field="pty")
            command = replace(command, stdin=False)
        source = ActivitySource.COMMAND if command else ActivitySource.ACCESS
        self.sandbox = await self.guests.wait_running(self.sandbox, source)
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
            except AgentTooOld:
                if not command or command.version != 2:
                    raise
                # This agent cannot know a repeat, so the key must be durable before the command starts.
                await self.sessions.flush()
                command = command.for_version_1()
                continue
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
                # The sandbox has no machine. That is final, unless an operation has started meanwhile.
                generation = self.sandbox.generation
                await self._reload()
                if self.sandbox.generation == generation or self.sandbox.desired_state == State.DELETED:
                    raise
            if not has_attached:
                self.sandbox = await self.guests.wait_running(await self.guests.reload(self.sandbox), source)
                continue
            async with aclosing(self.wait_running()) as heartbeats:
                async for heartbeat in heartbeats:
                    yield heartbeat

    async def wait_revoked(self) -> NoReturn:
        await self.sessions.wait_revoked(self.session.id, self.principal)

    async def close(self) -> None:
        """Lets the session expire, now that its process has ended."""
        if self.is_stored:
            with suppress(ServiceUnavailable):
                await self.sessions.mark_closed(self.session.id)

    @asynccontextmanager
    async def _attach(
        self, command: CommandSpec | None, after_id: int, checks: bool
    ) -> AsyncIterator[Attachment]:
        async with AsyncExitStack() as stack:
            stack.enter_context(self.guests.streaming(self.sandbox.id))
            agent = self.guests.agent(self.sandbox.id)
            try:
                attachment = await stack.enter_async_context(
                    agent.attach(self.session.process_id, command, after_id - checks, reports_end=checks)
                )
            except InvalidRequest:
                await self.close()  # It will never run, and its variables may be secrets.
                with suppress(ServiceUnavailable):
                    await self.sessions.flush()
                raise
            # Even if another request started it, whose API server may have died before recording that.
            if self.session.state is SessionState.PENDING:
                self.session = replace(self.session, state=SessionState.OPEN)
                # If this is lost, the agent still refuses to start a process that it knows.
                with suppress(ServiceUnavailable):
                    await self.sessions.mark_open(self.session.id)
            yield attachment

    async def wait_running(self) -> AsyncGenerator[KeepAlive]:
        with self.guests.subscribe(self.sandbox.id) as subscription:
            while True:
                yield KeepAlive(type="heartbeat")
                await self._reload()
                # A stop may yet fail, and the process then runs on.
                self.sandbox.require(State.RUNNING, State.STOPPING, *STARTING_STATES, *DORMANT)
                if self.sandbox.state == State.RUNNING:
                    return
                await self.guests.wake_if_suspended_for_memory(self.sandbox)
                await subscription.wait(HEARTBEAT_S)

    async def _reload(self) -> None:
        try:
            with suppress(ServiceUnavailable):
                self.sandbox = await self.guests.reload(self.sandbox)
        except NotFound:
            raise not_running("the sandbox was deleted") from None
