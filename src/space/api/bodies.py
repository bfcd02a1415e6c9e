"""What clients send."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, WithJsonSchema

from space.api.fields import Argv, Body, DiskMib, Duration, Env, MemoryMib, Metadata, Vcpu, text_up_to
from space.control.plane import Change, SandboxRequest
from space.control.sessions import CommandRequest
from space.model import limits
from space.model.durations import parse_duration
from space.model.egress.destinations import Strict
from space.model.egress.policy import Policy
from space.model.errors import InvalidRequest
from space.model.template import REFERENCE_PATTERN


class Resources(Body):
    prefix = "resources."
    synonyms: ClassVar = {
        "cpu": "vcpu",
        "cpu_count": "vcpu",
        "cores": "vcpu",
        "memory": "memory_mib",
        "ram": "memory_mib",
        "disk": "disk_mib",
    }

    vcpu: Vcpu | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None


class CreateSandbox(Body):
    synonyms: ClassVar = {
        "image": "template",
        "cpu_count": "vcpu",
        "cores": "vcpu",
        "disk_mib": "resources.disk_mib",
        "disk": "resources.disk_mib",
        "env_vars": "env",
        "environment": "env",
        "labels": "metadata",
        "timeout": "timeout_seconds",
        **dict.fromkeys(("network", "egress", "allow", "deny", "policy"), "network_policy"),
    }
    unsupported = ("auto_lifecycle", "idle_timeout", "idle_action", "volume_mounts")

    template: Annotated[
        str,
        text_up_to(512),
        WithJsonSchema({"type": "string", "pattern": REFERENCE_PATTERN, "examples": ["base"]}),
    ]
    runtime: Annotated[str, text_up_to(64)] | None = Field(None, description="By default, the server's best.")
    name: Annotated[str, text_up_to(limits.MAX_NAME_BYTES)] | None = None
    env: Env = Field({}, description="Inherited by every command, and never echoed.")
    metadata: Metadata = Field({}, description="Labels to filter lists by.")
    network_policy: Policy | None = Field(None, description="By default the template's, or else no network.")
    resources: Resources | None = None
    vcpu: Vcpu | None = Field(None, description="Short for `resources.vcpu`.")
    memory_mb: MemoryMib | None = Field(None, description="Short for `resources.memory_mib`.")
    timeout_seconds: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_DURATION_S,
        description="The idle timeout. It is recorded, and not yet acted on.",
    )

    def parsed(self) -> SandboxRequest:
        resources = self.resources.model_dump(exclude_none=True) if self.resources else {}
        for short, value, full in (("vcpu", self.vcpu, "vcpu"), ("memory_mb", self.memory_mb, "memory_mib")):
            if value is not None and resources.setdefault(full, value) != value:
                raise InvalidRequest(f"{short} and resources.{full} disagree", field=short)
        return SandboxRequest(
            self.template,
            self.runtime,
            self.name,
            resources,
            self.env,
            self.metadata,
            self.timeout_seconds,
            self.network_policy,
        )


class PolicyChange(Strict):
    mode: Literal["set", "inherit_template_default"]
    policy: Policy | None = None


class UpdateSandbox(Body):
    unsupported = ("resources", "auto_lifecycle")

    metadata: Metadata | None = Field(None, description="Replaces all of it.")
    network_policy: PolicyChange | None = None

    def parsed(self) -> Change:
        if not (change := self.network_policy):
            if self.metadata is None:
                raise InvalidRequest("give metadata or network_policy", field="body")
            return Change(self.metadata, None)
        if (change.mode == "set") != (change.policy is not None):
            raise InvalidRequest(
                "a policy goes with the mode set, and with no other", field="network_policy.policy"
            )
        return Change(self.metadata, change.policy or "the template's")


class CreateCommand(Body):
    synonyms: ClassVar = {
        "cmd": "command",
        "args": "command",
        "workdir": "cwd",
        "working_directory": "cwd",
        "env_vars": "env",
        "environment": "env",
        "timeout_seconds": "timeout",
        "username": "user",
    }
    unsupported = ("pty",)

    command: Argv = Field(
        description="The program and its arguments. No shell is implied.", examples=[["true"]]
    )
    cwd: Annotated[str, text_up_to(limits.MAX_PATH_BYTES)] | None = Field(
        None, description="By default, the user's home."
    )
    env: Env = Field({}, description="Laid over the sandbox's.")
    user: Annotated[str, text_up_to(limits.MAX_NAME_BYTES)] | None = Field(
        None, description="By default, the template's."
    )
    timeout: Duration | None = Field(
        None, description="When it is up, the command and all its children are killed."
    )
    stdin: bool | None = Field(
        None, description="An event stream carries no input, so the command sees end of file."
    )
    stream: bool | None = Field(
        None,
        description="True: answer with the events. False: with the result. Absent: with a session.",
    )

    def parsed(self) -> CommandRequest:
        if self.stdin and self.stream is not None:
            raise InvalidRequest("stdin cannot go with stream, which carries no input", field="stdin")
        timeout_s = parse_duration(self.timeout) if self.timeout else None
        return CommandRequest(self.command, self.env, self.cwd, self.user, timeout_s)


class SendSignal(Body):
    signal: int = Field(ge=1, le=64)
