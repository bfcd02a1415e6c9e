"""The keys that one organization's objects are encrypted under."""

from dataclasses import dataclass, field
from uuid import UUID


@dataclass(frozen=True)
class ObjectKeys:
    """One organization's keys. A worker gets them with each call that needs them, and never stores them."""

    owner: UUID
    by_id: dict[str, str] = field(repr=False, hash=False)
    """The keys, in hex. The last one encrypts."""

    @property
    def current(self) -> str:
        return next(reversed(self.by_id))
