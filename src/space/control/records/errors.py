"""The error of a failed operation or build."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from space.model.errors import SpaceError


@dataclass(frozen=True)
class ErrorRecord:
    code: str
    message: str
    retryable: bool
    details: dict[str, str]

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        details = {item["key"]: item["value"] for item in stored.get("details", ())}
        return cls(stored["code"], stored["message"], stored["retryable"], details)

    def encode(self) -> dict[str, Any]:
        details = [{"key": key, "value": value} for key, value in self.details.items()]
        return asdict(self) | {"details": details}

    def to_exception(self) -> SpaceError:
        return SpaceError.from_json(self.encode())
