"""The Python SDK. `space` offers the same names."""

from space.client.asynchronous import AsyncClient, AsyncEventStream, AsyncProcess, AsyncSandbox
from space.client.code import CodeContext, CodeError, CodeResult, Execution
from space.client.egress import EgressEvent, SecretInfo, credential, policy
from space.client.events import LifecycleEvent
from space.client.files import FileInfo
from space.client.forwarding import Forward
from space.client.lifecycle import SnapshotInfo
from space.client.nodes import NodeInfo
from space.client.ports import Port
from space.client.synchronous import Client, EventStream, Process, Sandbox
from space.client.templates import TemplateInfo
from space.client.values import CommandFailed, Output, ProcessInfo, Result, SandboxInfo
from space.client.volumes import VolumeInfo
from space.client.watches import FileEvent
from space.model.errors import (
    CapacityUnavailable,
    Conflict,
    FailedPrecondition,
    Forbidden,
    IdempotencyConflict,
    InvalidRequest,
    NotFound,
    OperationFailed,
    QuotaExceeded,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)

__all__ = [
    "AsyncClient",
    "AsyncEventStream",
    "AsyncProcess",
    "AsyncSandbox",
    "CapacityUnavailable",
    "Client",
    "CodeContext",
    "CodeError",
    "CodeResult",
    "CommandFailed",
    "Conflict",
    "EgressEvent",
    "EventStream",
    "Execution",
    "FailedPrecondition",
    "FileEvent",
    "FileInfo",
    "Forbidden",
    "Forward",
    "IdempotencyConflict",
    "InvalidRequest",
    "LifecycleEvent",
    "NodeInfo",
    "NotFound",
    "OperationFailed",
    "Output",
    "Port",
    "Process",
    "ProcessInfo",
    "QuotaExceeded",
    "RateLimited",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SecretInfo",
    "ServiceUnavailable",
    "SnapshotInfo",
    "SpaceError",
    "TemplateInfo",
    "Unauthorized",
    "VolumeInfo",
    "credential",
    "policy",
]
