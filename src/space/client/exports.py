"""The public names of the SDK. `space` and `space.client` import them from here on first use."""

from space.client.asynchronous import AsyncClient, AsyncSandbox
from space.client.code import CodeContext, CodeError, CodeResult, Execution
from space.client.commands import AsyncProcess, Process
from space.client.egress import EgressEvent, SecretInfo, credential, policy
from space.client.events import AsyncEventStream, EventStream, LifecycleEvent
from space.client.file_results import (
    EditResult,
    FileInfo,
    FileLines,
    FilePage,
    GlobResult,
    GrepLine,
    GrepResult,
    SkippedPath,
)
from space.client.forwarding import Forward
from space.client.history import BackgroundProcess, CommandInfo
from space.client.image_imports import ImageImport
from space.client.nodes import NodeInfo
from space.client.ports import Port
from space.client.results import (
    CommandFailed,
    CommandTimedOut,
    Output,
    OutputSoFar,
    ProcessInfo,
    Result,
    WaitTimedOut,
)
from space.client.sandbox_info import SandboxInfo, SnapshotInfo
from space.client.shells import AsyncShell, Shell, ShellInfo
from space.client.sync.report import SyncReport
from space.client.synchronous import Client, Sandbox
from space.client.templates import TemplateInfo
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
    "AsyncShell",
    "BackgroundProcess",
    "CapacityUnavailable",
    "Client",
    "CodeContext",
    "CodeError",
    "CodeResult",
    "CommandFailed",
    "CommandInfo",
    "CommandTimedOut",
    "Conflict",
    "EditResult",
    "EgressEvent",
    "EventStream",
    "Execution",
    "FailedPrecondition",
    "FileEvent",
    "FileInfo",
    "FileLines",
    "FilePage",
    "Forbidden",
    "Forward",
    "GlobResult",
    "GrepLine",
    "GrepResult",
    "IdempotencyConflict",
    "ImageImport",
    "InvalidRequest",
    "LifecycleEvent",
    "NodeInfo",
    "NotFound",
    "OperationFailed",
    "Output",
    "OutputSoFar",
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
    "Shell",
    "ShellInfo",
    "SkippedPath",
    "SnapshotInfo",
    "SpaceError",
    "SyncReport",
    "TemplateInfo",
    "Unauthorized",
    "VolumeInfo",
    "WaitTimedOut",
    "credential",
    "policy",
]
