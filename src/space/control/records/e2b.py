"""The options of a sandbox that only the E2B API has."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class E2bEgress:
    """The outbound options as the client gave them. They are only echoed; the network policy decides."""

    has_internet: bool | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def encode(self) -> dict[str, Any]:
        return {"has_internet": self.has_internet, "outward": self.options}


@dataclass(frozen=True)
class E2bPause:
    """The last pause that a client asked for."""

    snapshot_id: str | None
    has_memory: bool


@dataclass(frozen=True)
class E2bSettings:
    """The defaults are those of a sandbox that was created through the native API."""

    egress: E2bEgress = field(default_factory=E2bEgress)
    inbound: dict[str, Any] | None = None
    """The inbound options, in E2B's spelling. With none, no port is public."""
    pauses_with_memory: bool = True
    snapshot: str | None = None
    """The name of the snapshot that the sandbox was created from."""
    last_pause: E2bPause | None = None

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(
            E2bEgress(stored.get("has_internet"), stored.get("outward", {})),
            stored.get("inward"),
            stored.get("pauses_with_memory", True),
            stored.get("snapshot"),
            E2bPause(**stored["paused"]) if "paused" in stored else None,
        )

    def encode(self) -> dict[str, Any]:
        optional = {
            "inward": self.inbound,
            "snapshot": self.snapshot,
            "paused": asdict(self.last_pause) if self.last_pause else None,
        }
        always = {"version": 1, **self.egress.encode(), "pauses_with_memory": self.pauses_with_memory}
        return always | {name: value for name, value in optional.items() if value is not None}
