"""Response bodies for sandboxes, operations and commands."""

from datetime import UTC, datetime
from typing import Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from space.api.schemas.host_mounts import HostMount
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import AttachmentToken, SessionRecord
from space.dataplane.routes import attach_path, events_path
from space.dataplane.schemas import ServerFrame
from space.installation import is_rootless
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.rpc.agent.replies import ProcessInfo

T = TypeVar("T")

_FAIL_THE_SANDBOX = (OperationKind.CREATE, OperationKind.DELETE)
_STATUS_WHILE_PENDING = {
    kind: next(iter(transition.during.values())).value for kind, transition in TRANSITIONS.items()
} | {
    OperationKind.UPDATE: "updating",
    OperationKind.WAKE: State.RESTORING,
    OperationKind.CHECKPOINT: "checkpointing",
    OperationKind.FORK: "forking",
}
_NO_LIMITS = "the server has no root, so the host enforces no limit on CPU, memory or processes"


def _omitted_if_none() -> Any:
    return Field(None, exclude_if=lambda value: value is None)


class Detail(BaseModel):
    key: str
    value: str


class Error(BaseModel):
    code: str
    message: str
    request_id: str | None
    retryable: bool
    details: list[Detail]


class Page(BaseModel, Generic[T]):
    data: list[T]
    next_cursor: str | None


class Ok(BaseModel):
    ok: bool = True


class Condition(BaseModel):
    condition_type: str
    status: Literal["true", "false", "unknown"]
    reason: str
    message: str


class RequestedResources(BaseModel):
    vcpu: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None


class EffectiveResources(BaseModel):
    vcpu: int
    memory_mib: int
    disk_mib: int


class VolumeMount(BaseModel):
    volume: str
    mount: str
    permissions: Literal["rw", "ro"] = Field(
        description="Only the volume's `writer_id` has its changes saved."
    )


class Sandbox(BaseModel):
    id: str
    name: str | None
    state: str
    failure_code: str | None
    conditions: list[Condition]
    template: str
    template_digest: str
    resources: RequestedResources = Field(description="As requested; null where the default applies.")
    effective_resources: EffectiveResources
    pending_resources: EffectiveResources | None = Field(
        description="The size that its next start will give it, if that differs from `effective_resources`."
    )
    runtime: str
    isolation: str
    isolation_description: str
    environment: str
    node: str | None = Field(description="The node that the sandbox runs on.")
    metadata: dict[str, str | bool | int]
    helper_for: str | None = Field(description="The build or the volume that Space made it for, if any.")
    volume_mounts: list[VolumeMount]
    host_mounts: list[HostMount]
    idle_timeout: str | None
    idle_action: str | None
    expires_at: datetime | None = Field(
        description="When the idle policy, the lifetime or E2B's timeout next acts, if it is not used."
    )
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, record: SandboxRecord, wait: str | None = None) -> Self:
        """`wait` says why it waits for room, if it does."""
        status: Literal["true", "false"] = "true" if record.state == State.RUNNING else "false"
        message = record.failure or f"the sandbox is {record.state}"
        conditions = [
            Condition(condition_type=kind, status=status, reason=record.state, message=message)
            for kind in ("ready", "network_ready")
        ]
        if record.state == State.PAUSED and record.failure:
            conditions.append(
                Condition(condition_type="paused", status="true", reason="paused_by_host", message=message)
            )
        if record.state == State.STOPPED and record.is_stored:
            conditions.append(
                Condition(
                    condition_type="stopped", status="true", reason="stopped_on_request", message=message
                )
            )
        if effect := record.memory_pressure:
            conditions.append(
                Condition(
                    condition_type="memory_pressure", status="true", reason=effect, message=effect.explanation
                )
            )
        if wait:
            conditions.append(
                Condition(condition_type="queued", status="true", reason="waiting_for_room", message=wait)
            )
        if is_rootless():
            conditions.append(
                Condition(
                    condition_type="limits_enforced", status="false", reason="rootless", message=_NO_LIMITS
                )
            )
        idle_policy = record.effective_idle_policy
        first, idle = idle_policy.first, idle_policy.next(record.state, record.active_at, record.created_at)
        due_at = [plan[0] for plan in (idle, record.deadline_action) if plan]
        derived = {
            "failure_code": "runtime_failure" if record.state == State.FAILED else None,
            "conditions": conditions,
            "resources": vars(record.requested),
            "effective_resources": vars(record.spec.shape),
            "pending_resources": vars(record.next_shape) if record.next_shape != record.spec.shape else None,
            "isolation_description": record.isolation.description
            + (f"; {_NO_LIMITS}" if is_rootless() else ""),
            "node": None if record.is_stored else record.node,
            "volume_mounts": [
                VolumeMount(
                    volume=each.name, mount=each.path, permissions="ro" if each.is_read_only else "rw"
                )
                for each in record.mounts
            ],
            "host_mounts": list(map(HostMount.of, record.host_mounts)),
            "idle_timeout": f"{first.after_s:f}".rstrip("0").rstrip(".") + "s" if first else None,
            "idle_action": first.action if first else None,
            "expires_at": min(filter(None, [*due_at, record.lifetime_ends_at]), default=None),
        }
        return cls.model_validate(vars(record) | derived)


class Timeout(BaseModel):
    sandbox_id: str
    idle_timeout: str | None
    expires_at: datetime | None


class OperationResult(BaseModel):
    type: Literal["sandbox", "fork"] = "sandbox"
    sandbox_id: str
    sandbox_ids: list[str] | None = _omitted_if_none()
    state: str
    action: str | None
    controller_response: dict[str, str] = Field(
        description="A create's `start` is pool, restore or boot; a start's `disk` own, snapshot or template."
    )


class Operation(BaseModel):
    id: str
    kind: str
    state: str
    target_type: Literal["sandbox"] = "sandbox"
    target_id: str
    progress_message: str
    terminal_error_code: str | None
    terminal_error: dict[str, Any] | None
    result: OperationResult | None
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None
    updated_at: datetime

    @classmethod
    def of(cls, record: OperationRecord, wait: str | None = None) -> Self:
        action = None if record.kind == OperationKind.CREATE else record.kind.verb
        children = list(record.arguments.sandbox_ids) or None
        result = record.result and OperationResult(
            type="fork" if children else "sandbox",
            sandbox_id=record.sandbox_id,
            sandbox_ids=children,
            action=action,
            **record.result.encode(),
        )
        derived = {
            "target_id": record.sandbox_id,
            "progress_message": record.error.message if record.error else wait or record.state,
            "terminal_error_code": record.error and record.error.code,
            "terminal_error": record.error and vars(record.error),
            "result": result,
            "updated_at": record.completed_at or record.started_at or record.created_at,
        }
        return cls.model_validate(vars(record) | derived)


class Accepted(BaseModel):
    operation_id: str
    sandbox_id: str
    status: str = Field(description="`ready` when the sandbox is running, and otherwise its state.")
    sandbox_ids: list[str] | None = _omitted_if_none()
    snapshot_id: str | None = _omitted_if_none()
    build_id: str | None = _omitted_if_none()
    operation: Operation | None = _omitted_if_none()

    @classmethod
    def of(cls, record: OperationRecord) -> Self:
        if record.result:
            state: str = record.result.state
        elif record.error:
            state = State.FAILED if record.kind in _FAIL_THE_SANDBOX else record.from_state or State.FAILED
        else:
            state = _STATUS_WHILE_PENDING[record.kind]
        return cls(
            operation_id=record.id,
            sandbox_id=record.sandbox_id,
            status="ready" if state == State.RUNNING else state,
            sandbox_ids=list(record.arguments.sandbox_ids) or None,
            snapshot_id=record.snapshot_id if record.kind == OperationKind.CHECKPOINT else None,
            build_id=record.arguments.build_id,
            operation=Operation.of(record) if record.completed_at else None,
        )


class Attach(BaseModel):
    url: str
    events_url: str
    token: str
    expires_at: datetime
    token_transport: list[str] = ["first_frame", "sec_websocket_protocol", "authorization_header"]

    @classmethod
    def of(cls, record: SessionRecord, token: AttachmentToken) -> Self:
        return cls(
            url=attach_path(record.id),
            events_url=events_path(record.id),
            token=token.secret,
            expires_at=token.expires_at,
        )


class Command(BaseModel):
    session_id: str
    process_id: str
    sandbox_id: str
    state: str
    attach: Attach
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None

    @classmethod
    def of(cls, record: SessionRecord, token: AttachmentToken) -> Self:
        derived = {
            "session_id": record.id,
            "process_id": record.process_id,
            "attach": Attach.of(record, token),
        }
        return cls.model_validate(vars(record) | derived)


class CommandFrame(ServerFrame):
    """The first frame when a command is created with `stream: true`."""

    type: Literal["command"]
    command: Command


class CommandResult(BaseModel):
    process_id: str
    exit_code: int
    status: str
    reason: str | None = Field(description="`out_of_memory`, if that is why it was killed.")
    stdout: str = Field(
        description="Decoded as UTF-8, with U+FFFD for what is not. Stream to get exact bytes."
    )
    stderr: str
    truncated: bool


class Process(BaseModel):
    process_id: str
    pid: int
    command: list[str] = Field(description="Cut after 4096 characters.")
    cwd: str
    user: str
    tag: str | None = None
    state: Literal["exited"] | None = _omitted_if_none()
    exit_code: int | None = _omitted_if_none()
    exit_status: str | None = _omitted_if_none()
    signal: int | None = _omitted_if_none()
    ended_at: datetime | None = _omitted_if_none()

    @classmethod
    def of(cls, info: ProcessInfo) -> Self:
        process = cls(
            process_id=info.process_id, pid=info.pid, command=info.command, cwd=info.cwd, user=info.user
        )
        if info.exit:
            process.state = "exited"
            process.exit_code = info.exit.exit_code
            process.exit_status = info.exit.status
            process.signal = info.exit.signal
            process.ended_at = datetime.fromtimestamp(info.exit.ended_at, UTC)
        return process
