"""Idle policies as clients write them."""

from typing import Literal

from pydantic import Field

from space.api.schemas.fields import Duration
from space.model import limits
from space.model.durations import parse_duration
from space.model.egress.destinations import StrictModel
from space.model.errors import InvalidRequest
from space.model.idle import ActivitySource, IdleAction, IdlePolicy, PolicyStage
from space.model.text import printable

ActionName = Literal["pause", "suspend", "stop", "delete"]
SourceName = Literal["access", "command"]

_BUILT_IN = {
    "access_idle": ActivitySource.ACCESS,
    "command_idle": ActivitySource.COMMAND,
    "guest_activity": ActivitySource.ACCESS,
}


class Wake(StrictModel):
    on: list[SourceName] = Field([], max_length=2)


class ConditionSet(StrictModel):
    kind: Literal["inactivity"]
    activity_source: SourceName


class IdleStage(StrictModel):
    condition_set: str = Field(
        max_length=limits.MAX_KEY_BYTES,
        description="One of `condition_sets`, `access_idle`, `command_idle` or `guest_activity`.",
    )
    at: Duration
    action: ActionName


class AutoLifecycle(StrictModel):
    """An idle policy. With no stages, nothing happens to an idle sandbox."""

    wake: Wake = Wake()
    condition_sets: dict[str, ConditionSet] = Field({}, max_length=limits.MAX_IDLE_STAGES)
    stages: list[IdleStage] = Field([], max_length=limits.MAX_IDLE_STAGES)
    ignore_background_work: bool = Field(
        False, description="If true, processes that outlive their command do not count as activity."
    )

    def parsed(self) -> IdlePolicy:
        sources = _BUILT_IN | {
            name: ActivitySource(given.activity_source) for name, given in self.condition_sets.items()
        }
        for stage in self.stages:
            if stage.condition_set not in sources:
                raise InvalidRequest(
                    printable(
                        f"there is no condition set {stage.condition_set}; there are {', '.join(sources)}"
                    ),
                    field="auto_lifecycle.stages.condition_set",
                )
        stages = (
            PolicyStage(sources[stage.condition_set], parse_duration(stage.at), IdleAction(stage.action))
            for stage in self.stages
        )
        return IdlePolicy(
            tuple(stages), tuple(map(ActivitySource, self.wake.on)), self.ignore_background_work
        )


class AutoLifecycleChange(StrictModel):
    mode: Literal["set", "inherit_template_default"]
    policy: AutoLifecycle | None = None
