"""The Python SDK. `space` offers the same names."""

from space.client.asynchronous import AsyncClient, AsyncProcess, AsyncSandbox
from space.client.egress import EgressEvent, SecretInfo, credential, policy
from space.client.synchronous import Client, Process, Sandbox
from space.client.values import CommandFailed, Output, ProcessInfo, Result, SandboxInfo
from space.model.errors import (
    CapacityUnavailable,
    Conflict,
    FailedPrecondition,
    Forbidden,
    IdempotencyConflict,
    InvalidRequest,
    NotFound,
    OperationFailed,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "CapacityUnavailable",
    "Client",
    "CommandFailed",
    "Conflict",
    "EgressEvent",
    "FailedPrecondition",
    "Forbidden",
    "IdempotencyConflict",
    "InvalidRequest",
    "NotFound",
    "OperationFailed",
    "Output",
    "Process",
    "ProcessInfo",
    "RateLimited",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SecretInfo",
    "ServiceUnavailable",
    "SpaceError",
    "Unauthorized",
    "credential",
    "policy",
]
