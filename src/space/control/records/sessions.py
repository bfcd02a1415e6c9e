"""Sessions of commands, terminals, watches and ports, and the other ways to open a port."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from space.control.records.callers import IdempotencyKey, Principal
from space.model.ids import IdKind
from space.rpc.agent.client import CommandSpec


class SessionState(StrEnum):
    PENDING = "pending"
    OPEN = "open"
    CLOSED = "closed"
    REVOKED = "revoked"


@dataclass(frozen=True)
class WatchArguments:
    path: str
    """In the agent's wire encoding."""
    recursive: bool
    user: str | None


@dataclass(frozen=True)
class PortArguments:
    port: int
    protocol: str


@dataclass(frozen=True)
class SessionRecord:
    id: str
    sandbox_id: str
    state: SessionState
    command: CommandSpec | None = field(repr=False)
    """Kept only until the process starts, since its variables may be secrets."""
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None
    inherited_id: str | None
    """The id of a process that came with a snapshot."""
    watch: WatchArguments | None = None
    tunnel: PortArguments | None = None

    @property
    def kind(self) -> IdKind:
        return IdKind(self.id.partition("_")[0])

    @property
    def process_id(self) -> str:
        """The id by which the agent knows the process."""
        return self.inherited_id or f"{IdKind.SESSION}_{self.id.partition('_')[2]}"


@dataclass(frozen=True)
class AttachmentToken:
    secret: str = field(repr=False)
    expires_at: datetime


@dataclass(frozen=True)
class NewCommandSession:
    """The session of a command that starts in the request that creates it.

    The command is not stored, so only a repeat of that request can start it later.
    """

    id: str
    sandbox_id: str
    key: IdempotencyKey | None
    signature: str | None
    """Of the request that has the key."""
    token: AttachmentToken | None
    principal: Principal


@dataclass(frozen=True)
class CommandRequest:
    argv: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str | None
    user: str | None
    timeout_s: float | None
    stdin: bool = False
    terminal: list[int] | None = None
    is_string: bool = False
    """`argv` gives a string to bash, and another shell may stand in."""
    shell: str | None = None
    cwd_as_root: bool = False


@dataclass(frozen=True)
class PortRecord:
    """A guest's port that has an origin of its own."""

    sandbox_id: str
    port: int
    is_public: bool
    created_at: datetime
