"""What a request brings: the identity that it acts for, its idempotency key, and the page that it wants."""

from dataclasses import dataclass
from uuid import UUID

from space.model.digests import digest_of
from space.model.errors import Forbidden
from space.model.tenancy import Role

LAST_ID = "~"
"""Sorts after every id, so a listing that goes from newest to oldest starts here."""


@dataclass(frozen=True)
class Principal:
    """What a request or a token was authorized by. It lasts only while both parts are valid."""

    key_id: UUID | None
    sign_in: bytes | None = None


@dataclass(frozen=True)
class Caller:
    """Space's own background work sets only the organization and the project."""

    organization_id: UUID
    project_id: UUID
    is_operator: bool = False
    """An operator may also manage what all organizations share."""
    role: Role = Role.MEMBER
    key_id: UUID | None = None
    key_name: str = ""
    organization: str = ""
    project: str = ""
    requests_per_second: int | None = None
    sign_in: bytes | None = None
    """The fingerprint of the console's token, if the request carried one."""

    @property
    def is_console(self) -> bool:
        return self.sign_in is not None

    @property
    def principal(self) -> Principal:
        return Principal(self.key_id, self.sign_in)

    @property
    def only_project(self) -> UUID | None:
        """The project that the caller is limited to. None for an admin, who has access to all."""
        return None if self.role is Role.ADMIN else self.project_id

    def require_api_key(self) -> None:
        """Refuses a console token, so that a sign-in cannot be turned into something that outlasts it."""
        if self.is_console:
            raise Forbidden("this needs an API key, not the console's token")


@dataclass(frozen=True)
class IdempotencyKey:
    organization_id: UUID
    project_id: UUID
    route: str
    text: str
    request_digest: str

    @property
    def digest(self) -> str:
        """Is the same for a request and its repeats, and for no other."""
        return digest_of([str(self.project_id), self.route, self.text, self.request_digest])


@dataclass
class PageRequest:
    limit: int
    last_id: str | None = None
    """That of the previous page's last row."""

    @property
    def after(self) -> str:
        return self.last_id or ""

    @property
    def before(self) -> str:
        return self.last_id or LAST_ID
