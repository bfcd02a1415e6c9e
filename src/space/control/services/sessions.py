"""Sessions of commands, terminals, watches and ports, and the tokens that attach to them."""

import posixpath
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

from space.control.db import idempotency, sessions
from space.control.notifications import Notifications
from space.control.records.callers import Caller, IdempotencyKey, PageRequest, Principal
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import (
    AttachmentToken,
    CommandRequest,
    NewCommandSession,
    PortArguments,
    SessionRecord,
    SessionState,
    WatchArguments,
)
from space.control.records.tenancy import KEY_REVOKED
from space.control.services.base import Service, query
from space.control.services.guests import GuestService
from space.control.services.sandboxes import SandboxService
from space.control.session_backlog import SessionBacklog
from space.model.errors import NotFound, ServiceUnavailable, SpaceError, Unauthorized
from space.model.idle import ActivitySource
from space.model.ids import IdKind
from space.model.lifecycle import State
from space.rpc.agent.client import CommandSpec

_RECHECK_EVERY_S = 5


class Revoked(Unauthorized):
    pass


class NewSession(NamedTuple):
    sandbox: SandboxRecord
    session: SessionRecord
    token: AttachmentToken | None


@dataclass
class SessionService(Service):
    _notifications: Notifications
    _sandboxes: SandboxService
    _guests: GuestService
    _backlog: SessionBacklog

    _require_unrevoked = query(sessions.require_unrevoked)

    async def create(
        self,
        caller: Caller,
        sandbox_id: str,
        kind: IdKind,
        request: CommandRequest | WatchArguments | PortArguments,
        key: IdempotencyKey | None,
    ) -> NewSession:
        """Creates a session for a later attach. The response promises that, so the commit is durable."""
        sandbox = await self._sandboxes.get(caller, sandbox_id)
        if isinstance(request, CommandRequest):
            sandbox = await self._guests.wake_on_use(sandbox, ActivitySource.COMMAND)
            command = await self.resolve(sandbox, request)
            return await self._insert(caller, sandbox, kind, command, key)
        sandbox = await self._guests.wake_on_use(sandbox, ActivitySource.ACCESS)
        return await self._insert(caller, sandbox, kind, request, key)

    async def create_attached(
        self,
        caller: Caller,
        sandbox: SandboxRecord,
        request: CommandRequest,
        key: IdempotencyKey | None,
        *,
        with_token: bool,
    ) -> NewSession:
        """Creates the session of a command that this request also starts, without waiting for the disk.

        If a crash of the database loses the key, the guest still knows a repeat by the command's `once`.
        """
        sandbox = await self._guests.wake_on_use(sandbox, ActivitySource.COMMAND)
        keyring = self._database.keyring()
        command = await self.resolve(sandbox, request, key.digest if key else "")
        new = NewCommandSession(
            id=IdKind.SESSION.new(),
            sandbox_id=sandbox.id,
            key=key,
            signature=idempotency.sign(keyring, key) if key else None,
            token=sessions.new_token() if with_token else None,
            principal=caller.principal,
        )
        await self._backlog.wait_room()
        if session := await self._database.run(sessions.insert_lazily, new):
            self._backlog.record_new(new)
            return NewSession(sandbox, replace(session, command=command), new.token)
        await self.flush()
        return await self._insert(caller, sandbox, IdKind.SESSION, command, key, with_token=with_token)

    async def resolve(self, sandbox: SandboxRecord, request: CommandRequest, once: str = "") -> CommandSpec:
        """Applies the template's and the sandbox's defaults. A shell got them when it was opened."""
        template = await self._guests.manifest(sandbox)
        return CommandSpec(
            argv=request.argv,
            env={}
            if request.shell
            else template.env | sandbox.variables(self._database.keyring()) | request.env,
            cwd=posixpath.join(template.cwd or "", request.cwd) if request.cwd else template.cwd,
            user=request.user or template.user,
            timeout_s=request.timeout_s,
            stdin=request.stdin,
            terminal=request.terminal,
            is_in_workdir=request.cwd_as_root or not (request.cwd or request.user),
            accepts_any_shell=request.is_string,
            once=once,
            shell=request.shell or "",
            cwd_as_root=request.cwd_as_root,
        )

    async def authenticate(
        self, token: str, session_id: str
    ) -> tuple[SessionRecord, SandboxRecord, Principal]:
        if self._backlog.is_new(session_id):  # A crash of the database may have lost its token.
            await self.flush()
        return await self._database.run(sessions.authenticate, token, session_id)

    async def get(self, sandbox: SandboxRecord, session_id: str) -> SessionRecord:
        await self.flush()
        return await self._database.run(sessions.get, sandbox, session_id)

    async def list_page(self, sandbox_id: str, kind: IdKind | None, page: PageRequest) -> list[SessionRecord]:
        await self.flush()
        return await self._database.run(sessions.list_page, sandbox_id, kind, page)

    async def mark_open(self, session_id: str) -> None:
        """Writes at once if the command may be stored, or after a crash any attach could start it again."""
        await self._backlog.wait_room()
        self._backlog.record_state(session_id, SessionState.OPEN)
        if not self._backlog.is_new(session_id):
            await self._database.run(sessions.mark_open_lazily, session_id)

    async def mark_closed(self, session_id: str) -> None:
        """Writes behind. A session that stays open after a crash only lasts as long as its sandbox."""
        await self._backlog.wait_room()
        self._backlog.record_state(session_id, SessionState.CLOSED)

    async def flush(self) -> None:
        await self._backlog.flush()

    async def issue_token(
        self, caller: Caller, sandbox_id: str, process_id: str
    ) -> tuple[SessionRecord, AttachmentToken]:
        """Issues another token for a process. One that came with a snapshot gets a session first."""
        sandbox = await self._guests.wake_on_use(
            await self._sandboxes.get(caller, sandbox_id), ActivitySource.ACCESS
        )
        session = None
        with suppress(NotFound):
            session = await self.get(sandbox, process_id)
        if not session:
            agent = await self._guests.running_agent(await self._sandboxes.get(caller, sandbox_id))
            await agent.process(process_id)
        async with self._database.connection() as connection:
            session = session or await sessions.upsert_inherited(connection, sandbox, process_id)
            return session, await sessions.insert_token(connection, session, caller)

    async def revoke(self, sandbox: SandboxRecord, session_id: str) -> SessionRecord:
        session = await self.get(sandbox, session_id)
        await self._database.run(sessions.revoke, session.id)
        self._notifications.publish(session.id)
        if session.kind is IdKind.TERMINAL and sandbox.state == State.RUNNING:
            with suppress(SpaceError):  # It may never have started.
                await self._guests.agent(sandbox.id).kill(session.process_id)
        return await self.get(sandbox, session_id)

    async def wait_revoked(self, session_id: str, principal: Principal | None) -> NoReturn:
        check = partial(self._require_unrevoked, session_id, principal)
        await wait_revoked(self._notifications, session_id, check)

    async def _insert(
        self,
        caller: Caller,
        sandbox: SandboxRecord,
        kind: IdKind,
        request: CommandSpec | WatchArguments | PortArguments,
        key: IdempotencyKey | None,
        *,
        with_token: bool = True,
    ) -> NewSession:
        async with self._database.transaction() as connection:
            if isinstance(request, CommandSpec):
                session = await sessions.insert(connection, sandbox, kind, key, command=request)
            else:
                session = await sessions.insert(connection, sandbox, kind, key, arguments=request)
            token = await sessions.insert_token(connection, session, caller) if with_token else None
        return NewSession(sandbox, session, token)


async def wait_revoked(
    notifications: Notifications, topic: str, check: Callable[[], Awaitable[object]]
) -> NoReturn:
    """Raises Revoked once `check` raises Unauthorized. It checks at each notification, and periodically."""
    with notifications.subscribe(topic, KEY_REVOKED) as subscription:
        while True:
            await subscription.wait(_RECHECK_EVERY_S)
            try:
                with suppress(ServiceUnavailable):
                    await check()
            except Unauthorized as error:
                raise Revoked(error.message) from None
