"""Request bodies for sandboxes and commands."""

from typing import Annotated, Any, ClassVar, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import Field, WithJsonSchema, model_validator

from space.api.schemas.fields import (
    Body,
    DiskMib,
    Duration,
    DurationOrZero,
    Env,
    MemoryMib,
    Metadata,
    SandboxName,
    ShellName,
    StringOrArgv,
    UserName,
    Vcpu,
    reject_misspelt_fields,
    text_up_to,
)
from space.api.schemas.host_mounts import NewHostMount
from space.api.schemas.idle import ActionName, AutoLifecycle, AutoLifecycleChange
from space.control.records.sessions import CommandRequest
from space.control.records.templates import ImageRequest, Pull
from space.control.services.lifecycle import TEMPLATE_DEFAULT, SandboxUpdate
from space.control.services.sandboxes import SandboxRequest
from space.guest.protocol import under_bash
from space.model import limits, volumes
from space.model.durations import parse_duration
from space.model.egress.destinations import StrictModel
from space.model.egress.policy import Policy
from space.model.errors import InvalidRequest
from space.model.host_mounts import normalize_points
from space.model.idle import IdleAction, IdlePolicy
from space.model.ids import IdKind
from space.model.images import MAX_NAME_CHARS, ImageName
from space.model.shape import ResourceRequest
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


class VolumeMount(StrictModel):
    volume: str = Field(pattern=volumes.NAME_PATTERN, description="Its name or id.")
    mount: Annotated[str, text_up_to(limits.MAX_PATH_BYTES // 4)]
    permissions: Literal["rw", "ro"] = "rw"


class Login(StrictModel):
    registry: Annotated[str, text_up_to(1024)]
    username: Annotated[str, text_up_to(1024)]
    password: Annotated[str, text_up_to(16_384)] = Field(repr=False)


class CreateSandbox(Body):
    synonyms: ClassVar = {
        "docker_image": "image",
        "pull_policy": "pull",
        "cpu_count": "vcpu",
        "cores": "vcpu",
        "disk_mib": "resources.disk_mib",
        "disk": "resources.disk_mib",
        "env_vars": "env",
        "environment": "env",
        "labels": "metadata",
        "snapshot_id": "snapshot",
        "volumes": "volume_mounts",
        "mounts": "volume_mounts",
        "lifetime": "max_lifetime",
        "queue": "queue_timeout",
        "timeout": "timeout_seconds",
        **dict.fromkeys(("network", "egress", "allow", "deny", "policy"), "network_policy"),
    }

    template: (
        Annotated[
            str,
            text_up_to(512),
            WithJsonSchema({"type": "string", "pattern": REFERENCE_PATTERN, "examples": ["base"]}),
        ]
        | None
    ) = Field(None, description="Required, unless `image` or `snapshot` is given.")
    image: Annotated[str, text_up_to(MAX_NAME_CHARS)] | None = Field(
        None, description="An image in a registry. It is imported at its first use. Its CMD is not run."
    )
    pull: Pull | None = Field(
        None, description="When to ask the registry for `image`. By default, `missing`."
    )
    logins: list[Login] = Field([], max_length=16, description="For `image`. They are never stored.")
    snapshot: str | None = Field(None, description="The id of a snapshot to restore.")
    runtime: Annotated[str, text_up_to(64)] | None = Field(None, description="By default, the server's best.")
    name: SandboxName | None = Field(
        None, description="Unique in the project. A batch of several gets `NAME-1` and so on."
    )
    env: Env = Field({}, description="Inherited by every command, and never echoed.")
    metadata: Metadata = Field({}, description="Labels to filter lists by.")
    network_policy: Policy | None = Field(None, description="By default the template's, or else no network.")
    resources: Resources | None = None
    volume_mounts: list[VolumeMount] | None = Field(None, max_length=limits.MAX_MOUNTS)
    host_mounts: list[NewHostMount] | None = Field(
        None, max_length=limits.MAX_HOST_MOUNTS, description="Directories of the server's host, shared live."
    )
    vcpu: Vcpu | None = Field(None, description="Short for `resources.vcpu`.")
    memory_mb: MemoryMib | None = Field(None, description="Short for `resources.memory_mib`.")
    timeout_seconds: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_DURATION_S,
        description="Short for `idle_timeout`.",
    )
    idle_timeout: Duration | None = Field(
        None, description="By default 6 hours. If given, an access also wakes it."
    )
    idle_action: ActionName | None = Field(None, description="By default, suspend.")
    auto_lifecycle: AutoLifecycle | None = Field(
        None, description="The long form of `idle_timeout` and `idle_action`."
    )
    max_lifetime: Duration | None = Field(
        None, description="It is deleted after this long, even if it is busy."
    )
    queue_timeout: DurationOrZero | None = Field(
        None, description="How long it may wait for room; `0s` fails at once. By default the server's."
    )

    @model_validator(mode="before")
    @classmethod
    def _needs_a_source(cls, body: Any) -> Any:
        if isinstance(body, dict) and all(
            body.get(name) is None for name in ("template", "image", "snapshot")
        ):
            reject_misspelt_fields(body, cls.model_fields, cls.synonyms)
            raise RequestValidationError(
                [{"type": "missing", "loc": ("body", "template"), "msg": "Field required"}]
            )
        return body

    def parsed(self, default_registry: str | None) -> SandboxRequest:
        resources = self.resources.model_dump(exclude_none=True) if self.resources else {}
        for short, value, full in (("vcpu", self.vcpu, "vcpu"), ("memory_mb", self.memory_mb, "memory_mib")):
            if value is not None and resources.setdefault(full, value) != value:
                raise InvalidRequest(f"{short} and resources.{full} disagree", field=short)
        for name in ("template", "runtime", "resources", "volume_mounts", "host_mounts"):
            if (resources if name == "resources" else getattr(self, name)) and self.snapshot is not None:
                raise InvalidRequest(f"{name} cannot go with snapshot, which decides that", field=name)
        mounts = [
            volumes.MountRequest(each.volume, each.mount, each.permissions == "ro")
            for each in self.volume_mounts or ()
        ]
        directories = self.host_mounts or []
        volume_mounts = volumes.normalize_mounts(mounts)
        points = normalize_points([each.mount for each in directories], [each.path for each in mounts])
        return SandboxRequest(
            template=self.template,
            snapshot=None if self.snapshot is None else IdKind.SNAPSHOT.parse(self.snapshot, "snapshot"),
            runtime=self.runtime,
            name=self.name,
            resources=ResourceRequest(**resources),
            env=self.env,
            metadata=self.metadata,
            network_policy=self.network_policy,
            idle_policy=self._idle_policy(),
            max_lifetime_s=parse_duration(self.max_lifetime) if self.max_lifetime else None,
            queue_timeout_s=parse_duration(self.queue_timeout, may_be_zero=True)
            if self.queue_timeout
            else None,
            mounts=volume_mounts,
            host_mounts=[each.parsed(point) for each, point in zip(directories, points, strict=True)],
            image=self._image(default_registry),
        )

    def _image(self, default_registry: str | None) -> ImageRequest | None:
        if self.image is None:
            if stray := [name for name in ("pull", "logins") if getattr(self, name)]:
                raise InvalidRequest(f"{stray[0]} goes only with image", field=stray[0])
            return None
        if others := [name for name in ("template", "snapshot") if getattr(self, name) is not None]:
            raise InvalidRequest(f"image cannot go with {others[0]}; give one of the two", field="image")
        try:
            name = ImageName.parse(self.image, default_registry)
        except InvalidRequest as error:
            raise InvalidRequest(error.message, field="image") from None
        logins = {login.registry: (login.username, login.password) for login in self.logins}
        return ImageRequest(self.image, name, self.pull or "missing", logins)

    def _idle_policy(self) -> IdlePolicy | None:
        seconds = parse_duration(self.idle_timeout) if self.idle_timeout else self.timeout_seconds
        if self.timeout_seconds and self.timeout_seconds != seconds:
            raise InvalidRequest("timeout_seconds and idle_timeout disagree", field="timeout_seconds")
        if self.auto_lifecycle is not None:
            if seconds or self.idle_action:
                raise InvalidRequest(
                    "auto_lifecycle cannot go with idle_timeout or idle_action", field="auto_lifecycle"
                )
            return self.auto_lifecycle.parsed()
        if self.idle_action and not seconds:
            raise InvalidRequest("idle_action needs idle_timeout", field="idle_action")
        return (
            IdlePolicy.after(seconds, IdleAction(self.idle_action or IdleAction.SUSPEND)) if seconds else None
        )


class PolicyChange(StrictModel):
    mode: Literal["set", "inherit_template_default"]
    policy: Policy | None = None


class UpdateSandbox(Body):
    synonyms: ClassVar = {
        "vcpu": "resources.vcpu",
        "memory_mb": "resources.memory_mib",
        "memory_mib": "resources.memory_mib",
    }

    resources: Resources | None = Field(
        None, description="New vCPUs or memory. What cannot change at once waits for the next start."
    )
    name: SandboxName | None = Field(
        None, description="A new name, which applies at once. An empty one removes it."
    )
    metadata: Metadata | None = Field(None, description="Replaces all the existing metadata.")
    network_policy: PolicyChange | None = None
    auto_lifecycle: AutoLifecycleChange | None = None

    def parsed(self) -> SandboxUpdate:
        network, idle = self.network_policy, self.auto_lifecycle
        sizes = self.resources.model_dump(exclude_none=True) if self.resources else {}
        if self.name is None and self.metadata is None and not network and not idle and not sizes:
            raise InvalidRequest(
                "give name, resources, metadata, network_policy or auto_lifecycle", field="body"
            )
        for name, change in (("network_policy", network), ("auto_lifecycle", idle)):
            if change and (change.mode == "set") != (change.policy is not None):
                raise InvalidRequest(
                    "a policy goes with the mode set, and with no other", field=f"{name}.policy"
                )
        return SandboxUpdate(
            self.metadata,
            (network.policy or TEMPLATE_DEFAULT) if network else None,
            (idle.policy.parsed() if idle.policy else TEMPLATE_DEFAULT) if idle else None,
            resources=ResourceRequest(**sizes) if sizes else None,
            name=self.name,
        )


class TerminalSize(Body):
    synonyms: ClassVar = {"columns": "cols", "width": "cols", "height": "rows"}

    cols: int = Field(ge=1, le=65_535)
    rows: int = Field(ge=1, le=65_535)


class ProcessEnvironment(Body):
    """The options that commands, terminals and shells share."""

    synonyms: ClassVar[dict[str, str]] = {
        "workdir": "cwd",
        "working_directory": "cwd",
        "env_vars": "env",
        "environment": "env",
        "username": "user",
    }

    cwd: Annotated[str, text_up_to(limits.MAX_PATH_BYTES)] | None = Field(
        None, description="By default the template's, or else the user's home."
    )
    env: Env = Field({}, description="Added to the sandbox's variables.")
    user: UserName | None = Field(None, description="By default, the template's.")


class ProcessOptions(ProcessEnvironment):
    """The options that commands and terminals share."""

    synonyms: ClassVar = ProcessEnvironment.synonyms | {
        "cmd": "command",
        "args": "command",
        "timeout_seconds": "timeout",
    }

    timeout: Duration | None = Field(
        None, description="After this long, the command and all its children are killed."
    )
    cwd_as_root: bool = Field(
        False, description="Enter `cwd` before becoming `user`, as Docker does, so that it needs no access."
    )

    def to_request(
        self, command: str | list[str], stdin: bool, size: TerminalSize | None, shell: str | None = None
    ) -> CommandRequest:
        return CommandRequest(
            argv=under_bash(command) if isinstance(command, str) else command,
            env=self.env,
            cwd=self.cwd,
            user=self.user,
            timeout_s=parse_duration(self.timeout) if self.timeout else None,
            stdin=stdin,
            terminal=[size.cols, size.rows] if size else None,
            is_string=isinstance(command, str),
            shell=shell,
            cwd_as_root=self.cwd_as_root,
        )


_NOT_IN_A_SHELL = {
    "cwd": "run `cd`, or give it when you open the shell",
    "env": "run `export`, or give it when you open the shell",
    "user": "give it when you open the shell",
    "pty": "run the command by itself",
}


class CreateCommand(ProcessOptions):
    command: StringOrArgv = Field(
        description="A list is a program and its arguments. A string runs under bash, or else `sh`.",
        examples=[["true"]],
    )
    shell: ShellName | None = Field(
        None, description="The persistent shell that runs the string, after its earlier commands."
    )
    stdin: bool | None = Field(
        None, description="Input comes by WebSocket. If an event stream starts it, it has none."
    )
    pty: TerminalSize | None = Field(
        None, description="Runs it on a terminal. It must be started by WebSocket."
    )
    stream: bool | None = Field(
        None,
        description="True: answer with the events. False: with the result. Absent: with a session.",
    )

    def parsed(self) -> CommandRequest:
        for name in ("stdin", "pty"):
            if getattr(self, name) and self.stream is not None:
                raise InvalidRequest(f"{name} cannot go with stream, which carries no input", field=name)
        if self.shell and not isinstance(self.command, str):
            raise InvalidRequest("a command for a shell must be a string, not a list", field="command")
        for name, instead in _NOT_IN_A_SHELL.items():
            if self.shell and getattr(self, name):
                raise InvalidRequest(f"{name} cannot go with shell; {instead}", field=name)
        return self.to_request(self.command, bool(self.stdin), self.pty, self.shell)


class SendSignal(Body):
    signal: int = Field(ge=1, le=64)
