"""What happens to a sandbox that nobody uses."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, Self

from space.model.lifecycle import State


class ActivitySource(StrEnum):
    ACCESS = "access"
    """Any request that reaches the guest, an attached stream, a running command, or a process at work."""
    COMMAND = "command"
    """A command that starts or runs."""


class IdleAction(StrEnum):
    """Mildest first."""

    PAUSE = "pause"
    SUSPEND = "suspend"
    STOP = "stop"
    DELETE = "delete"


_APPLIES_IN = {
    IdleAction.PAUSE: (State.RUNNING,),
    IdleAction.SUSPEND: (State.RUNNING, State.PAUSED),
    IdleAction.STOP: (State.RUNNING, State.PAUSED, State.SUSPENDED),
    IdleAction.DELETE: tuple(State),
}


@dataclass(frozen=True)
class PolicyStage:
    source: ActivitySource
    after_s: float
    action: IdleAction


@dataclass(frozen=True)
class IdlePolicy:
    stages: tuple[PolicyStage, ...]
    wake_on: tuple[ActivitySource, ...] = ()
    ignores_background_work: bool = False

    @classmethod
    def after(cls, seconds: float, action: IdleAction = IdleAction.SUSPEND) -> Self:
        """Builds the short form: one stage, and a wake on access."""
        return cls((PolicyStage(ActivitySource.ACCESS, seconds, action),), (ActivitySource.ACCESS,))

    @classmethod
    def decode(cls, stored: Mapping[str, Any]) -> Self:
        stages = (
            PolicyStage(ActivitySource(stage["source"]), stage["after_s"], IdleAction(stage["action"]))
            for stage in stored["stages"]
        )
        return cls(
            tuple(stages),
            tuple(map(ActivitySource, stored["wake_on"])),
            stored.get("ignores_background_work", False),
        )

    def encode(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}

    @property
    def first(self) -> PolicyStage | None:
        return min(self.stages, key=lambda stage: stage.after_s, default=None)

    def with_timeout(self, seconds: float) -> "IdlePolicy":
        """Moves the first stage to `seconds`. Later stages keep their distance from it."""
        if self is DEFAULT_IDLE_POLICY or not self.first:
            return self.after(seconds)
        shift_s = seconds - self.first.after_s
        return replace(
            self, stages=tuple(replace(stage, after_s=stage.after_s + shift_s) for stage in self.stages)
        )

    def wakes_on(self, source: ActivitySource) -> bool:
        return source in self.wake_on or ActivitySource.ACCESS in self.wake_on

    def next(
        self, state: str, active_at: Mapping[ActivitySource, datetime], now: datetime
    ) -> tuple[datetime, IdleAction] | None:
        """Returns the strongest action that is due, or else the one that will be due first, with its time."""
        planned = [
            (active_at[stage.source] + timedelta(seconds=stage.after_s), stage.action)
            for stage in self.stages
            if state in _APPLIES_IN[stage.action]
        ]
        if due := [plan for plan in planned if plan[0] <= now]:
            return max(due, key=lambda plan: list(IdleAction).index(plan[1]))
        return min(planned, default=None)


DEFAULT_IDLE_POLICY = IdlePolicy((PolicyStage(ActivitySource.ACCESS, 6 * 3600, IdleAction.SUSPEND),))
