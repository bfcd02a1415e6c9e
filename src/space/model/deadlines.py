"""A deadline that activity does not move, for clients that renew it themselves."""

from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from space.model.lifecycle import OperationKind, State

# Whatever woke it needs time to use it, however short its first deadline was.
_MIN_AFTER_WAKE_S = 300

STORING_KINDS = (OperationKind.SUSPEND, OperationKind.STOP)
"""A deadline treats a stop as a suspend, since its owner wants the files kept."""


@dataclass(frozen=True)
class Deadline:
    length_s: float
    """Counted from when the sandbox is ready."""
    suspends: bool = False
    """Whether the sandbox is suspended when the deadline passes. Otherwise it is deleted."""
    kept_s: float | None = None
    """How long the sandbox may stay suspended."""
    runs_on: bool = False
    """Whether the deadline keeps running during the present suspension, which no user asked for."""

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(**{name: value for name, value in stored.items() if name != "version"})

    def encode(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    def runs_on_after(self, from_state: State, cause: str | None) -> bool:
        """Whether it keeps running after this suspend. A shutdown must not keep a short-lived sandbox."""
        is_involuntary = cause in ("shutdown", "drain", "eviction")
        return is_involuntary and not self.suspends and (self.runs_on or from_state is not State.SUSPENDED)

    def remaining_after(
        self, kind: OperationKind, from_state: State, cause: str | None = None
    ) -> timedelta | None:
        """Returns the time left once that operation has succeeded, or None if the deadline is unchanged."""
        if kind is OperationKind.CREATE:
            return timedelta(seconds=self.length_s)
        if kind in STORING_KINDS and from_state is not State.STOPPED:
            was_running = from_state is not State.SUSPENDED or self.runs_on
            return timedelta() if was_running and not self.runs_on_after(from_state, cause) else None
        was_down = from_state not in (State.RUNNING, State.PAUSED)
        if was_down and kind in (OperationKind.WAKE, OperationKind.START, OperationKind.ROLLBACK):
            return timedelta(seconds=max(self.length_s, _MIN_AFTER_WAKE_S))
        return None

    def next(self, state: str, ends_at: datetime) -> tuple[datetime, OperationKind] | None:
        if state in (State.RUNNING, State.PAUSED) and self.suspends:
            return ends_at, OperationKind.SUSPEND
        if (state == State.SUSPENDED and not self.runs_on) or self.suspends:
            return (ends_at + timedelta(seconds=self.kept_s), OperationKind.DELETE) if self.kept_s else None
        return ends_at, OperationKind.DELETE
