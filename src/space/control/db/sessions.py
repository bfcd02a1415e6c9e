"""Sessions of commands, terminals, watches and ports, and the tokens that attach to them."""

import dataclasses
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any
from uuid import UUID

from space.control.db import idempotency, templates
from space.control.db.database import Connection, keyring_of
from space.control.db.encryption import COMMAND
from space.control.db.sandboxes import SandboxRecord
from space.control.tenancy.callers import KEY_IS_VALID, Caller, require_valid
from space.model.credentials import Credential, fingerprint
from space.model.errors import Conflict, Forbidden, NotFound, Unauthorized
from space.model.ids import IdKind
from space.rpc.agent.client import CommandSpec

_SESSION_LIFE = timedelta(hours=24)
_TOKEN_LIFE = timedelta(minutes=5)


class SessionState(StrEnum):
    PENDING = "pending"
    OPEN = "open"
    CLOSED = "closed"
    REVOKED = "revoked"


@dataclass(frozen=True)
class SessionRecord:
    id: str
    sandbox_id: str
    state: str
    command: dict[str, Any] | None = field(repr=False)
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    inherited_id: str | None
    arguments: dict[str, Any]

    @property
    def kind(self) -> IdKind:
        return IdKind(self.id.partition("_")[0])

    @property
    def process_id(self) -> str:
        """The agent's name for it."""
        return self.inherited_id or f"{IdKind.SESSION}_{self.id.partition('_')[2]}"


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    expires_at: datetime


@dataclass(frozen=True)
class CommandRequest:
    argv: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    user: str | None
    timeout_s: float | None
    stdin: bool = False
    terminal: list[int] | None = None


async def create(
    connection: Connection,
    sandbox: SandboxRecord,
    asked: CommandRequest,
    key: idempotency.IdempotencyKey | None,
    kind: IdKind = IdKind.SESSION,
) -> SessionRecord:
    """Runs nothing. Needs a transaction."""
    template = await templates.manifest_of(connection, sandbox.template_digest)
    command = CommandSpec(
        argv=asked.argv,
        env=template.env | sandbox.variables(keyring_of(connection)) | asked.env,
        cwd=posixpath.join(template.cwd or "", asked.cwd) if asked.cwd else template.cwd,
        user=asked.user or template.user,
        timeout_s=asked.timeout_s,
        stdin=asked.stdin,
        terminal=asked.terminal,
        is_in_workdir=not (asked.cwd or asked.user),
    )
    return await add(connection, sandbox, kind, key, command=command)


async def add(
    connection: Connection,
    sandbox: SandboxRecord,
    kind: IdKind,
    key: idempotency.IdempotencyKey | None,
    *,
    command: CommandSpec | None = None,
    arguments: dict[str, Any] | None = None,
) -> SessionRecord:
    session_id = kind.new()
    if first_id := await idempotency.earlier(connection, key, session_id):
        with suppress(NotFound):
            if (first := await get(connection, sandbox, first_id)).state != SessionState.REVOKED:
                return first
        raise Conflict("the session that this Idempotency-Key made has ended", reason="session_ended")
    plain = dataclasses.asdict(command) if command else None
    encrypted = COMMAND.encrypt(keyring_of(connection), sandbox.organization_id, plain) if plain else None
    [row] = await connection.fetch(
        """
        INSERT INTO sessions (id, sandbox_id, state, command, expires_at, arguments)
        VALUES ($1, $2, 'pending', $3, now() + $4, $5) RETURNING *
        """,
        *(session_id, sandbox.id, encrypted, _SESSION_LIFE, arguments or {}),
    )
    return dataclasses.replace(SessionRecord(**row), command=plain)


def _decrypted(connection: Connection, sandbox: SandboxRecord, session: SessionRecord) -> SessionRecord:
    if not session.command:
        return session
    command = COMMAND.decrypt(keyring_of(connection), sandbox.organization_id, session.command)
    return dataclasses.replace(session, command=command)


async def get(connection: Connection, sandbox: SandboxRecord, session_id: str) -> SessionRecord:
    """By its own id, or its process's."""
    row = await connection.fetchrow(
        """
        SELECT * FROM sessions
        WHERE (id IN ($1, $3) OR inherited_id = $1) AND sandbox_id = $2 AND coalesce(expires_at > now(), true)
        """,
        *(session_id, sandbox.id, session_id.replace(f"{IdKind.SESSION}_", f"{IdKind.TERMINAL}_")),
    )
    if not row:
        what = "process" if session_id.startswith(IdKind.SESSION) else "session"
        raise NotFound(f"the sandbox has no {what} {session_id}")
    return _decrypted(connection, sandbox, SessionRecord(**row))


async def of_sandbox(
    connection: Connection, sandbox_id: str, kind: IdKind | None, after: str | None, limit: int
) -> list[SessionRecord]:
    """Without their commands."""
    rows = await connection.fetch(
        """
        SELECT * FROM sessions
        WHERE sandbox_id = $1 AND starts_with(id, $2) AND id > $3 AND coalesce(expires_at > now(), true)
        ORDER BY id LIMIT $4
        """,
        *(sandbox_id, kind or "", after or "", limit),
    )
    return [dataclasses.replace(SessionRecord(**row), command=None) for row in rows]


async def revoke(connection: Connection, session_id: str) -> None:
    await connection.execute(
        """
        UPDATE sessions SET state = 'revoked', command = NULL, expires_at = now() + $2, updated_at = now()
        WHERE id = $1
        """,
        *(session_id, _SESSION_LIFE),
    )


async def require_unrevoked(connection: Connection, session_id: str, key_id: UUID | None) -> None:
    await require_valid(connection, key_id)
    if await connection.fetchval("SELECT state = 'revoked' FROM sessions WHERE id = $1", session_id):
        raise Unauthorized("the session has been revoked")


async def inherit(connection: Connection, sandbox: SandboxRecord, process_id: str) -> SessionRecord:
    """For a process that came with a snapshot. No token of the sandbox that started it opens this session."""
    [row] = await connection.fetch(
        """
        INSERT INTO sessions (id, sandbox_id, state, inherited_id) VALUES ($1, $2, 'open', $3)
        ON CONFLICT (sandbox_id, inherited_id) WHERE inherited_id IS NOT NULL
        DO UPDATE SET state = 'open', expires_at = NULL RETURNING *
        """,
        *(IdKind.SESSION.new(), sandbox.id, process_id),
    )
    return SessionRecord(**row)


async def issue_token(connection: Connection, session: SessionRecord, caller: Caller) -> Token:
    """Earlier tokens stay valid."""
    if session.state == SessionState.REVOKED:
        raise Conflict("the session has been revoked", reason="session_ended")
    token = Token(Credential.ATTACHMENT_TOKEN.new(), datetime.now(UTC) + _TOKEN_LIFE)
    await connection.execute(
        """
        INSERT INTO attachment_tokens (fingerprint, session_id, expires_at, key_id)
        SELECT $1, sessions.id, $3, $4 FROM sessions, api_keys
        WHERE sessions.id = $2 AND api_keys.id = $4 FOR KEY SHARE
        """,
        *(fingerprint(token.secret), session.id, token.expires_at, caller.key_id),
    )
    return token


async def authenticate(
    connection: Connection, token: str, session_id: str
) -> tuple[SessionRecord, SandboxRecord, UUID | None]:
    """With the key that got the token."""
    row = await connection.fetchrow(
        f"""
        SELECT session AS session, sandbox AS sandbox, key_id
        FROM attachment_tokens token LEFT JOIN api_keys ON api_keys.id = key_id
        JOIN sessions session ON session.id = token.session_id
        JOIN sandboxes sandbox ON sandbox.id = session.sandbox_id
        WHERE token.fingerprint = $1 AND token.expires_at > now() AND session.state <> 'revoked'
          AND {KEY_IS_VALID}
        """,
        fingerprint(token),
    )
    if not row:
        raise Unauthorized("the attachment token is unknown or has expired")
    if row["session"]["id"] != session_id:
        raise Forbidden("the attachment token is for another session")
    sandbox = SandboxRecord(**row["sandbox"])
    return _decrypted(connection, sandbox, SessionRecord(**row["session"])), sandbox, row["key_id"]


async def mark_open(connection: Connection, session_id: str) -> None:
    """From now on no attach can start the process again, even after the agent has forgotten it."""
    await connection.execute(
        """
        UPDATE sessions SET state = 'open', command = NULL, expires_at = NULL, updated_at = now()
        WHERE id = $1 AND state = 'pending'
        """,
        session_id,
    )


async def mark_closed(connection: Connection, session_id: str) -> None:
    await connection.execute(
        """
        UPDATE sessions SET state = 'closed', command = NULL, expires_at = now() + $2, updated_at = now()
        WHERE id = $1 AND state NOT IN ('closed', 'revoked')
        """,
        *(session_id, _SESSION_LIFE),
    )
