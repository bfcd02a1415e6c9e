"""What is serialised with a run. So no key, login or variable may be a field here."""

from typing import Any, Literal, Self

from agents.sandbox.session import BaseSandboxClientOptions, SandboxSessionState
from pydantic import BaseModel, ConfigDict, Field, model_validator


class SpaceSandboxClientOptions(BaseSandboxClientOptions):
    """Except for the last two, these are the options of `space.Client.create`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    type: Literal["space"] = "space"
    template: str | None = None
    image: str | None = None
    checkpoint: str | None = None
    """The id of one of Space's snapshots, which `create` calls `snapshot`."""
    runtime: str | None = None
    vcpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    network_policy: dict[str, Any] | None = None
    volumes: dict[str, str] = Field(default_factory=dict)
    metadata: dict[str, str | int | bool] = Field(default_factory=dict)
    idle_timeout: float | str = "1h"
    """After this the sandbox is suspended, until its next use."""
    max_lifetime: float | str | None = None
    queue_timeout: float | str | None = None
    exposed_ports: tuple[int, ...] = ()
    on_exit: Literal["delete", "suspend", "checkpoint"] = "delete"
    """What becomes of the sandbox when its session ends. The last two keep its processes for a resume."""

    @model_validator(mode="after")
    def _refuse_lost_writes(self) -> Self:
        is_copied = self.on_exit == "checkpoint"
        if is_copied and any(not volume.endswith(":ro") for volume in self.volumes.values()):
            raise ValueError('a copy of a volume is never saved, so a writable one needs on_exit="suspend"')
        return self


class RunningCommand(BaseModel):
    """A command that the model knows by a session id."""

    model_config = ConfigDict(frozen=True)

    process_id: str
    has_terminal: bool
    offset: int = 0
    """How much of its output the model has had."""


class SpaceSandboxSessionState(SandboxSessionState):
    type: Literal["space"] = "space"
    options: SpaceSandboxClientOptions = Field(default_factory=SpaceSandboxClientOptions)
    sandbox_id: str | None = None
    """None before the session has started, and once its sandbox is deleted."""
    checkpoint_id: str | None = None
    """The snapshot that the session last took, with `on_exit="checkpoint"`."""
    commands: dict[int, RunningCommand] = Field(default_factory=dict)
