"""A deadline that activity does not move, for clients that renew it themselves."""

from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from space.model.lifecycle import OperationKind, State

# Whatever woke it needs time to use it, however short its first term was.
_LEAST_AFTER_WAKE_S = 300


@dataclass(frozen=True)
class Deadline:
    length_s: float
    """From when the sandbox is ready."""
    suspends: bool = False
    """At its end. Otherwise the sandbox is deleted."""
    kept_s: float | None = None
    """How long it may stay suspended."""
    runs_on: bool = False
    """Through its present suspension, which nobody asked for."""

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: value for name, value in stored.items() if name != "version"})

    def encode(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def runs_on_after(self, from_state: State, cause: str | None) -> bool:
        """After a suspension. A shutdown's must not keep for ever what was meant to last minutes."""
        is_unasked = cause in ("shutdown", "drain", "eviction")
        return is_unasked and not self.suspends and (self.runs_on or from_state is not State.SUSPENDED)

    def left_after(
        self, kind: OperationKind, from_state: State, cause: str | None = None
    ) -> timedelta | None:
        """Once that operation has succeeded; None if it leaves the end where it is."""
        if kind is OperationKind.CREATE:
            return timedelta(seconds=self.length_s)
        if kind is OperationKind.SUSPEND:
            was_running = from_state is not State.SUSPENDED or self.runs_on
            return timedelta() if was_running and not self.runs_on_after(from_state, cause) else None
        was_down = from_state not in (State.RUNNING, State.PAUSED)
        if was_down and kind in (OperationKind.WAKE, OperationKind.START, OperationKind.ROLLBACK):
            return timedelta(seconds=max(self.length_s, _LEAST_AFTER_WAKE_S))
        return None

    def next(self, state: str, ends_at: datetime) -> tuple[datetime, OperationKind] | None:
        if state in (State.RUNNING, State.PAUSED) and self.suspends:
            return ends_at, OperationKind.SUSPEND
        if (state == State.SUSPENDED and not self.runs_on) or self.suspends:
            return (ends_at + timedelta(seconds=self.kept_s), OperationKind.DELETE) if self.kept_s else None
        return ends_at, OperationKind.DELETE
