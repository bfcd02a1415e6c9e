"""Names and addresses in a cluster, and who may say what to whom."""

import re
import secrets
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

LOCAL = "local"
"""The node of the host that `space up` also runs the api on."""
NAME_PATTERN = r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$"
"""Kubernetes' own rule for a node."""
CONTROLLER_PORT = 7070
NODE_PORT = 7071


class PeerRole(StrEnum):
    CONTROLLER = "controller"
    """Any call to a node."""
    DATA_PLANE = "data-plane"
    """Only connections to guests."""
    WORKER = "worker"
    """Only its own heartbeats and renewals."""
    INVITED = "invited"
    """Only to ask for a worker's certificate."""


@dataclass(frozen=True)
class Peer:
    """What a certificate says of its holder."""

    role: PeerRole
    name: str = "any"
    ticket: str = "none"
    """A node's ticket is also in its row. Changing it there revokes all the node's earlier certificates."""

    @classmethod
    def parse(cls, uri: str) -> Self | None:
        match = re.fullmatch(rf"space://({'|'.join(PeerRole)})/([^/_]+)/([^/_]+)", uri)
        return cls(PeerRole(match[1]), match[2], match[3]) if match else None

    @classmethod
    def from_id(cls, text: str) -> Self:
        role, name, ticket = text.split("_")
        return cls(PeerRole(role), name, ticket)

    @property
    def id(self) -> str:
        """The id that a revocation names. It stays the same through renewals."""
        return f"{self.role}_{self.name}_{self.ticket}"

    def refusal(self, why: str) -> str:
        if self.role is PeerRole.CONTROLLER:
            return f"the certificate {self.id} {why}"
        if self.name == LOCAL:
            return (
                f"the certificate {self.id} {why}; once that host is frozen, `space up` there makes another"
            )
        return f"the certificate {self.id} {why}; its holder needs a new invitation"

    def __str__(self) -> str:
        return f"space://{self.role}/{self.name}/{self.ticket}"


def new_ticket() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class HostPort:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = 0) -> Self:
        match = re.fullmatch(r"([a-z0-9.-]{1,253}|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", text.strip().lower())
        if not match or int(match[2] or 0) > 65_535:
            raise ValueError("write an address as HOST or HOST:PORT")
        return cls(match[1].strip("[]"), default_port if match[2] is None else int(match[2]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
