"""Idle policies as clients write them."""

from typing import Literal

from pydantic import Field

from space.api.schemas.fields import Duration
from space.model import limits
from space.model.durations import parse_duration
from space.model.egress.destinations import Strict
from space.model.errors import InvalidRequest
from space.model.idle import Action, IdlePolicy, PolicyStage, Source
from space.model.text import printable

ActionName = Literal["pause", "suspend", "delete"]
SourceName = Literal["access", "command"]

_BUILT_IN = {"access_idle": Source.ACCESS, "command_idle": Source.COMMAND, "guest_activity": Source.ACCESS}


class Wake(Strict):
    on: list[SourceName] = Field([], max_length=2)


class ConditionSet(Strict):
    kind: Literal["inactivity"]
    activity_source: SourceName


class IdleStage(Strict):
    condition_set: str = Field(
        max_length=limits.MAX_KEY_BYTES,
        description="One of `condition_sets`, `access_idle`, `command_idle` or `guest_activity`.",
    )
    at: Duration
    action: ActionName


class AutoLifecycle(Strict):
    """An idle policy. With no stages, nothing happens to an idle sandbox."""

    wake: Wake = Wake()
    condition_sets: dict[str, ConditionSet] = Field({}, max_length=limits.MAX_IDLE_STAGES)
    stages: list[IdleStage] = Field([], max_length=limits.MAX_IDLE_STAGES)
    ignore_background_work: bool = Field(
        False, description="If true, processes that outlive their command do not count as activity."
    )

    def parsed(self) -> IdlePolicy:
        sources = _BUILT_IN | {
            name: Source(given.activity_source) for name, given in self.condition_sets.items()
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
            PolicyStage(sources[stage.condition_set], parse_duration(stage.at), Action(stage.action))
            for stage in self.stages
        )
        return IdlePolicy(tuple(stages), tuple(map(Source, self.wake.on)), self.ignore_background_work)


class AutoLifecycleChange(Strict):
    mode: Literal["set", "inherit_template_default"]
    policy: AutoLifecycle | None = None
