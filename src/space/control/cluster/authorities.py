"""A cluster's certificate authorities: the keys in an api's file, and the state of their rotation."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

from space.certificates import Authority, read_authorities
from space.control.db import certificates
from space.control.db.database import Connection
from space.model.errors import HostError, Unauthorized


@dataclass(frozen=True)
class Authorities:
    every: list[Authority]
    """Those of the file, the oldest first."""
    pending: frozenset[str] = frozenset()
    """Ids of those that do not sign yet, since not everyone would trust them."""
    retired: frozenset[str] = frozenset()
    missing: str | None = None
    """The newest, if only other apis have it."""

    @classmethod
    async def reconcile(cls, connection: Connection, every: list[Authority], notice: timedelta) -> Self:
        """Compares the file with the database. A new authority signs once every api has had it for
        `notice`.
        """
        ids = [authority.id for authority in every]
        stored = await certificates.list_authorities(connection)
        lacking = [each for each in stored if each.id not in ids and not each.is_retired]
        if any(each.is_pending for each in lacking):
            await certificates.postpone_other_authorities(connection, ids, notice)
        if new := set(ids) - {each.id for each in stored}:
            await certificates.insert_authorities(connection, sorted(new), notice)
        return cls(
            every,
            frozenset(new | {each.id for each in stored if each.is_pending}),
            frozenset(each.id for each in stored if each.is_retired),
            stored[-1].id if not new and stored[-1] in lacking else None,
        )

    @property
    def in_use(self) -> list[Authority]:
        if found := [authority for authority in self.every if authority.id not in self.retired]:
            return found
        raise HostError(
            "every authority in this api's keys/cluster.pem has been retired",
            hint="Give it the file that the other apis have.",
        )

    @property
    def signing(self) -> Authority:
        oldest, *newer = self.in_use
        return [oldest, *(authority for authority in newer if authority.id not in self.pending)][-1]

    @property
    def bundle(self) -> str:
        """All the authorities' certificates. Retired ones are included, so a refusal can say why."""
        return b"".join(authority.certificate for authority in self.every).decode()

    def get(self, authority_id: str) -> Authority:
        if found := next((authority for authority in self.every if authority.id == authority_id), None):
            return found
        raise Unauthorized(f"the authority {authority_id} is no longer in keys/cluster.pem")

    def successor_of(self, authority_id: str) -> Authority:
        """Returns the authority for a node's next certificate, which is never an older one."""
        return max(self.get(authority_id), self.signing, key=self.every.index)


def read_file(path: Path) -> list[Authority]:
    try:
        return read_authorities(path.read_bytes())
    except (OSError, ValueError):
        raise HostError(
            f"{path} must hold the key and the certificate of each of the cluster's authorities"
        ) from None
