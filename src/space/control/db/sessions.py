"""Queries for sessions, and for the tokens that attach to them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from space.control.db import api_keys, idempotency, sql
from space.control.db.database import Connection, keyring_of
from space.control.db.filters import COMMIT_ASYNCHRONOUSLY, KEY_IS_VALID, SIGN_IN_IS_VALID
from space.control.db.sandboxes import SANDBOX
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, IdempotencyKey, PageRequest, Principal
from space.control.records.encryption import COMMAND, Encrypted
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import (
    AttachmentToken,
    NewCommandSession,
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
# A state only moves on: pending, open, closed, revoked. A row that stays as it is gets written all the same,
# since PostgreSQL waits for the disk only at a commit that wrote something.
_MOVES_ON = (
    "(sessions.state, given.state) IN (('pending', 'open'), ('pending', 'closed'), ('open', 'closed'))"
)
_ADVANCE = f"""
    UPDATE sessions SET
        state = CASE WHEN {_MOVES_ON} THEN given.state ELSE sessions.state END,
        command = CASE WHEN given.state = 'pending' THEN command END,
        expires_at = CASE WHEN NOT {_MOVES_ON} THEN expires_at
            WHEN given.state = 'closed' THEN now() + $kept END,
        updated_at = CASE WHEN {_MOVES_ON} THEN now() ELSE updated_at END
"""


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
    stored = (
        COMMAND.encrypt(keyring_of(connection), sandbox.organization_id, asdict(command)) if command else None
    )
    if first_id := await idempotency.claim(connection, key, session_id):
        with suppress(NotFound):
            if (first := await get(connection, sandbox, first_id)).state != SessionState.REVOKED:
                is_given = stored and not first.command and await _give_command(connection, first.id, stored)
                return replace(first, command=command) if is_given else first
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
        command=stored,
        lifetime=_SESSION_LIFETIME,
        arguments=arguments or {},
    )
    return replace(session, command=command)


async def insert_lazily(connection: Connection, new: NewCommandSession) -> SessionRecord | None:
    """Inserts the session, its key and its token in one statement, with an asynchronous commit.

    Returns None if the key has been used.
    """
    # Each parameter is tested in a subquery, or PostgreSQL would plan all of this each time.
    query = f"""
        WITH claimed AS ({idempotency.INSERT_UNUSED}), session AS (
            INSERT INTO sessions (id, sandbox_id, state, expires_at)
            SELECT $id, $new.sandbox_id, 'pending', now() + $lifetime
            WHERE (SELECT $key.text::text) IS NULL OR EXISTS (SELECT FROM claimed)
            ON CONFLICT DO NOTHING RETURNING *
        ), token AS (
            INSERT INTO attachment_tokens (fingerprint, session_id, expires_at, key_id, sign_in)
            SELECT $token, session.id, $new.token.expires_at, api_keys.id, $new.principal.sign_in
            FROM session, api_keys WHERE api_keys.id = $new.principal.key_id
            AND (SELECT $token::bytea) IS NOT NULL FOR KEY SHARE OF api_keys
        )
        SELECT {_SESSION.columns} FROM session AS sessions, {COMMIT_ASYNCHRONOUSLY}
    """
    return await _SESSION.fetch_optional(
        connection,
        query,
        new=new,
        id=new.id,
        lifetime=_SESSION_LIFETIME,
        key=new.key,
        signature=new.signature,
        key_lifetime=idempotency.LIFETIME,
        token=new.token and fingerprint(new.token.secret),
    )


async def restore(connection: Connection, new: NewCommandSession) -> None:
    """Inserts the session again if it is missing and its sandbox is not. A repeat may have its key by now."""
    query = """
        SELECT NOT EXISTS (SELECT FROM sessions WHERE id = $new.id) FROM sandboxes
        WHERE id = $new.sandbox_id AND state <> 'deleted'
    """
    if await sql.fetch_bool(connection, query, new=new) and not await insert_lazily(connection, new):
        await insert_lazily(connection, replace(new, key=None))


def new_token() -> AttachmentToken:
    return AttachmentToken(Credential.ATTACHMENT_TOKEN.new(), datetime.now(UTC) + _TOKEN_LIFETIME)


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
    token = new_token()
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


async def mark_open_lazily(connection: Connection, session_id: str) -> None:
    """Drops the command, so that no attach can start it again, even after the agent has forgotten it."""
    query = f"""
        UPDATE sessions SET state = 'open', command = NULL, expires_at = NULL, updated_at = now()
        WHERE id = $id AND state = 'pending' RETURNING {COMMIT_ASYNCHRONOUSLY}
    """
    await sql.execute(connection, query, id=session_id)


async def advance(connection: Connection, session_id: str, state: SessionState) -> None:
    """Moves the session on to this state, unless it is there or further already."""
    query = f"{_ADVANCE} FROM (SELECT $state::text) AS given (state) WHERE id = $id"
    await sql.execute(connection, query, id=session_id, state=state, kept=_SESSION_LIFETIME)


async def advance_unlocked(connection: Connection, states: Mapping[str, SessionState]) -> list[str]:
    """The same for many. Returns the ids that it wrote: waiting for one row while holding others could
    deadlock with a sandbox's deletion.
    """
    query = f"""
        WITH free AS (SELECT id FROM sessions WHERE id = ANY ($ids) FOR NO KEY UPDATE SKIP LOCKED)
        {_ADVANCE} FROM unnest($ids::text[], $states::text[]) AS given (id, state)
        WHERE sessions.id = given.id AND given.id IN (SELECT id FROM free) RETURNING sessions.id
    """
    return await sql.fetch_column(
        connection, query, ids=list(states), states=list(states.values()), kept=_SESSION_LIFETIME
    )


async def _give_command(connection: Connection, session_id: str, command: Encrypted) -> bool:
    """Lets a repeat start the command of a pending session, whose first request may have died before that."""
    query = "UPDATE sessions SET command = $command WHERE id = $id AND state = 'pending' RETURNING true"
    return await sql.fetch_bool(connection, query, id=session_id, command=command)


def _with_command(
    connection: Connection, sandbox: SandboxRecord, session: SessionRecord, stored: Encrypted | None
) -> SessionRecord:
    if not stored:
        return session
    command = COMMAND.decrypt(keyring_of(connection), sandbox.organization_id, stored)
    return replace(session, command=CommandSpec(**command))
