"""The error of a failed operation or build."""

from dataclasses import dataclass, field

from space.model.errors import SpaceError


@dataclass(frozen=True)
class ErrorRecord:
    code: str
    message: str
    retryable: bool
    details: list[dict[str, str]] = field(default_factory=list)

    def to_exception(self) -> SpaceError:
        return SpaceError.from_json(vars(self))
