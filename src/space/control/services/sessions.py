"""Sessions of commands, terminals, watches and ports, and the tokens that attach to them."""

import posixpath
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, NoReturn

from space.control.db import sessions, templates
from space.control.db.database import Connection, keyring_of
from space.control.notifications import Notifications
from space.control.records.callers import Caller, IdempotencyKey, Principal
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import (
    AttachmentToken,
    CommandRequest,
    PortArguments,
    SessionRecord,
    WatchArguments,
)
from space.control.records.tenancy import KEY_REVOKED
from space.control.services.base import Service, query
from space.control.services.guests import GuestService
from space.control.services.sandboxes import SandboxService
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

    authenticate = query(sessions.authenticate)
    get = query(sessions.get)
    list_page = query(sessions.list_page)
    mark_open = query(sessions.mark_open)
    mark_closed = query(sessions.mark_closed)
    _require_unrevoked = query(sessions.require_unrevoked)

    async def create(
        self,
        caller: Caller,
        sandbox_id: str,
        kind: IdKind,
        request: CommandRequest | WatchArguments | PortArguments,
        key: IdempotencyKey | None,
        *,
        with_token: bool = True,
    ) -> NewSession:
        source = ActivitySource.COMMAND if isinstance(request, CommandRequest) else ActivitySource.ACCESS
        sandbox = await self._guests.wake_on_use(await self._sandboxes.get(caller, sandbox_id), source)
        async with self._database.transaction() as connection:
            if isinstance(request, CommandRequest):
                command = await _resolve_command(connection, sandbox, request)
                session = await sessions.insert(connection, sandbox, kind, key, command=command)
            else:
                session = await sessions.insert(connection, sandbox, kind, key, arguments=request)
            token = await sessions.insert_token(connection, session, caller) if with_token else None
        return NewSession(sandbox, session, token)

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
        async with self._database.connection() as connection:
            session = await sessions.get(connection, sandbox, session_id)
            await sessions.revoke(connection, session.id)
        self._notifications.publish(session.id)
        if session.kind is IdKind.TERMINAL and sandbox.state == State.RUNNING:
            with suppress(SpaceError):  # It may never have started.
                await self._guests.agent(sandbox.id).kill(session.process_id)
        return await self.get(sandbox, session_id)

    async def wait_revoked(self, session_id: str, principal: Principal | None) -> NoReturn:
        check = partial(self._require_unrevoked, session_id, principal)
        await wait_revoked(self._notifications, session_id, check)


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


async def _resolve_command(
    connection: Connection, sandbox: SandboxRecord, request: CommandRequest
) -> CommandSpec:
    """Applies the template's and the sandbox's defaults."""
    template = await templates.get_manifest(connection, sandbox.template_digest)
    return CommandSpec(
        argv=request.argv,
        env=template.env | sandbox.variables(keyring_of(connection)) | request.env,
        cwd=posixpath.join(template.cwd or "", request.cwd) if request.cwd else template.cwd,
        user=request.user or template.user,
        timeout_s=request.timeout_s,
        stdin=request.stdin,
        terminal=request.terminal,
        is_in_workdir=not (request.cwd or request.user),
    )
