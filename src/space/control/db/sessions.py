"""Queries for sessions, and for the tokens that attach to them."""

from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from space.control.db import api_keys, idempotency, sql
from space.control.db.database import Connection, keyring_of
from space.control.db.filters import KEY_IS_VALID, SIGN_IN_IS_VALID
from space.control.db.sandboxes import SANDBOX
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, IdempotencyKey, PageRequest, Principal
from space.control.records.encryption import COMMAND, Encrypted
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import (
    AttachmentToken,
    PortArguments,
    SessionRecord,
    SessionState,
    WatchArguments,
)
from space.model.credentials import Credential, fingerprint
from space.model.errors import Conflict, Forbidden, NotFound, Unauthorized
from space.model.ids import IdKind
from space.rpc.agent.client import CommandSpec

_SESSION_LIFETIME = timedelta(hours=24)
_TOKEN_LIFETIME = timedelta(minutes=5)

# The command is encrypted, so a query that needs it selects it apart, for `_with_command`.
_SESSION = RowMapper(
    SessionRecord,
    "sessions",
    command="NULL",
    watch=f"CASE WHEN starts_with(sessions.id, '{IdKind.WATCH}_') THEN sessions.arguments END",
    tunnel=f"CASE WHEN starts_with(sessions.id, '{IdKind.PORT}_') THEN sessions.arguments END",
)
_IS_UNEXPIRED = "coalesce(expires_at > now(), true)"


async def insert(
    connection: Connection,
    sandbox: SandboxRecord,
    kind: IdKind,
    key: IdempotencyKey | None,
    *,
    command: CommandSpec | None = None,
    arguments: WatchArguments | PortArguments | None = None,
) -> SessionRecord:
    session_id = kind.new()
    if first_id := await idempotency.claim(connection, key, session_id):
        with suppress(NotFound):
            if (first := await get(connection, sandbox, first_id)).state != SessionState.REVOKED:
                return first
        raise Conflict("the session that this Idempotency-Key made has ended", reason="session_ended")
    session = await _SESSION.fetch_one(
        connection,
        f"""
        INSERT INTO sessions (id, sandbox_id, state, command, expires_at, arguments)
        VALUES ($id, $sandbox_id, 'pending', $command, now() + $lifetime, $arguments)
        RETURNING {_SESSION.columns}
        """,
        id=session_id,
        sandbox_id=sandbox.id,
        command=command and COMMAND.encrypt(keyring_of(connection), sandbox.organization_id, asdict(command)),
        lifetime=_SESSION_LIFETIME,
        arguments=arguments or {},
    )
    return replace(session, command=command)


async def upsert_inherited(connection: Connection, sandbox: SandboxRecord, process_id: str) -> SessionRecord:
    """Gives a process that came with a snapshot its own session, which no token of the parent's opens."""
    query = f"""
        INSERT INTO sessions (id, sandbox_id, state, inherited_id) VALUES ($id, $sandbox_id,
        'open', $process_id)
        ON CONFLICT (sandbox_id, inherited_id) WHERE inherited_id IS NOT NULL
        DO UPDATE SET state = 'open', expires_at = NULL RETURNING {_SESSION.columns}
    """
    return await _SESSION.fetch_one(
        connection, query, id=IdKind.SESSION.new(), sandbox_id=sandbox.id, process_id=process_id
    )


async def get(connection: Connection, sandbox: SandboxRecord, session_id: str) -> SessionRecord:
    """Finds a session by its own id, or by its process's."""
    query = f"""
        SELECT {_SESSION.columns}, command AS stored_command FROM sessions
        WHERE (id IN ($id, $terminal_id) OR inherited_id = $id) AND sandbox_id = $sandbox_id
        AND {_IS_UNEXPIRED}
    """
    terminal_id = session_id.replace(f"{IdKind.SESSION}_", f"{IdKind.TERMINAL}_")
    row = await sql.fetch_row(
        connection, query, id=session_id, terminal_id=terminal_id, sandbox_id=sandbox.id
    )
    if not row:
        what = "process" if session_id.startswith(IdKind.SESSION) else "session"
        raise NotFound(f"the sandbox has no {what} {session_id}")
    return _with_command(connection, sandbox, _SESSION.decode(row), row["stored_command"])


async def list_page(
    connection: Connection, sandbox_id: str, kind: IdKind | None, page: PageRequest
) -> list[SessionRecord]:
    """Returns sessions without their commands."""
    query = f"""
        SELECT {_SESSION.columns} FROM sessions
        WHERE sandbox_id = $sandbox_id AND starts_with(id, $prefix) AND id > $page.after AND {_IS_UNEXPIRED}
        ORDER BY id LIMIT $page.limit
    """
    return await _SESSION.fetch_all(connection, query, sandbox_id=sandbox_id, prefix=kind or "", page=page)


async def insert_token(connection: Connection, session: SessionRecord, caller: Caller) -> AttachmentToken:
    """Earlier tokens stay valid."""
    if session.state == SessionState.REVOKED:
        raise Conflict("the session has been revoked", reason="session_ended")
    token = AttachmentToken(Credential.ATTACHMENT_TOKEN.new(), datetime.now(UTC) + _TOKEN_LIFETIME)
    query = """
        INSERT INTO attachment_tokens (fingerprint, session_id, expires_at, key_id, sign_in)
        SELECT $token, sessions.id, $expires_at, $caller.key_id, $caller.sign_in FROM sessions, api_keys
        WHERE sessions.id = $id AND api_keys.id = $caller.key_id FOR KEY SHARE
    """
    await sql.execute(
        connection,
        query,
        token=fingerprint(token.secret),
        id=session.id,
        expires_at=token.expires_at,
        caller=caller,
    )
    return token


async def authenticate(
    connection: Connection, token: str, session_id: str
) -> tuple[SessionRecord, SandboxRecord, Principal]:
    """Returns the session that the token opens, its sandbox, and whom the token was issued to."""
    query = f"""
        SELECT {_SESSION.columns}, {SANDBOX.columns}, sessions.command AS stored_command, key_id, sign_in
        FROM attachment_tokens AS token LEFT JOIN api_keys ON api_keys.id = key_id
        JOIN sessions ON sessions.id = token.session_id JOIN sandboxes ON sandboxes.id = sessions.sandbox_id
        WHERE token.fingerprint = $token AND token.expires_at > now() AND sessions.state <> 'revoked'
          AND {KEY_IS_VALID} AND {SIGN_IN_IS_VALID}
    """
    if not (row := await sql.fetch_row(connection, query, token=fingerprint(token))):
        raise Unauthorized("the attachment token is unknown or has expired")
    session, sandbox = _SESSION.decode(row), SANDBOX.decode(row, start=len(_SESSION.names))
    if session.id != session_id:
        raise Forbidden("the attachment token is for another session")
    principal = Principal(row["key_id"], row["sign_in"])
    return _with_command(connection, sandbox, session, row["stored_command"]), sandbox, principal


async def require_unrevoked(connection: Connection, session_id: str, principal: Principal | None) -> None:
    if principal:
        await api_keys.require_valid(connection, principal)
    query = "SELECT state = 'revoked' FROM sessions WHERE id = $id"
    if await sql.fetch_bool(connection, query, id=session_id):
        raise Unauthorized("the session has been revoked")


async def revoke(connection: Connection, session_id: str) -> None:
    query = """
        UPDATE sessions SET state = 'revoked', command = NULL, expires_at = now() + $kept, updated_at = now()
        WHERE id = $id
    """
    await sql.execute(connection, query, id=session_id, kept=_SESSION_LIFETIME)


async def mark_open(connection: Connection, session_id: str) -> None:
    """Drops the command, so that no attach can start it again, even after the agent has forgotten it."""
    query = """
        UPDATE sessions SET state = 'open', command = NULL, expires_at = NULL, updated_at = now()
        WHERE id = $id AND state = 'pending'
    """
    await sql.execute(connection, query, id=session_id)


async def mark_closed(connection: Connection, session_id: str) -> None:
    query = """
        UPDATE sessions SET state = 'closed', command = NULL, expires_at = now() + $kept, updated_at = now()
        WHERE id = $id AND state NOT IN ('closed', 'revoked')
    """
    await sql.execute(connection, query, id=session_id, kept=_SESSION_LIFETIME)


def _with_command(
    connection: Connection, sandbox: SandboxRecord, session: SessionRecord, stored: Encrypted | None
) -> SessionRecord:
    if not stored:
        return session
    command = COMMAND.decrypt(keyring_of(connection), sandbox.organization_id, stored)
    return replace(session, command=CommandSpec(**command))
