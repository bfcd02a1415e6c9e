"""The FastAPI dependencies that give a route its caller, its services and the headers that routes share."""

import inspect
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple, get_args

from fastapi import Header, Request, params
from pydantic import BaseModel

from space.api.schemas import responses
from space.builds.builder import Builder
from space.control.audit_log import AuditSubject
from space.control.controllers.garbage import GarbageCollector
from space.control.gauges import Gauges
from space.control.notifications import Notifications
from space.control.reconciler.loop import REFUSALS
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.api_keys import ApiKeyService
from space.control.services.builds import BuildService
from space.control.services.commands import CommandService
from space.control.services.container import Services
from space.control.services.egress import EgressService
from space.control.services.events import EventService
from space.control.services.guests import GuestService
from space.control.services.lifecycle import LifecycleService
from space.control.services.nodes import NodeService
from space.control.services.operations import OperationService
from space.control.services.pools import PoolService
from space.control.services.ports import PortService
from space.control.services.sandboxes import SandboxService
from space.control.services.secrets import SecretService
from space.control.services.sessions import SessionService
from space.control.services.snapshots import SnapshotService
from space.control.services.templates import TemplateService
from space.control.services.tenancy import TenancyService
from space.control.services.tokens import TokenService
from space.control.services.volume_files import VolumeFileService
from space.control.services.volumes import VolumeService
from space.model import limits
from space.model.digests import digest_of
from space.model.errors import InvalidRequest
from space.settings import Settings
from space.telemetry import tracing

_PREFETCHED_FOR_S = 0.25


@dataclass(frozen=True)
class _Provided(params.Depends):
    read: Callable[[Request], object] | None = None


def provide(read: Callable[[Request], object]) -> params.Depends:
    """Makes a dependency that runs on the event loop. FastAPI would give a plain function a thread."""

    async def dependency(request: Request) -> object:
        return read(request)

    return _Provided(dependency, read=read)


def construct(cls: type) -> params.Depends:
    """The same for a class whose constructor's parameters are dependencies.

    It reads those that come from `provide` itself, since FastAPI takes far longer to solve one.
    """
    readers: dict[str, Callable[[Request], object]] = {}
    solved = [inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request)]
    for name, parameter in inspect.signature(cls).parameters.items():
        *_, marker = get_args(parameter.annotation) or [None]
        if isinstance(marker, _Provided) and marker.read:
            readers[name] = marker.read
        elif parameter.annotation is Request:
            readers[name] = lambda request: request
        else:
            solved.append(parameter)

    async def dependency(request: Request, **arguments: object) -> object:
        return cls(**arguments, **{name: read(request) for name, read in readers.items()})

    dependency.__signature__ = inspect.Signature(solved)  # type: ignore[attr-defined]
    return params.Depends(dependency)


def _service(select: Callable[[Services], object]) -> params.Depends:
    return provide(lambda request: select(request.app.state.services))


CurrentCaller = Annotated[Caller, provide(lambda request: request.state.caller)]
Subject = Annotated[AuditSubject, provide(lambda request: request.state.subject)]
CurrentSettings = Annotated[Settings, provide(lambda request: request.app.state.settings)]
TemplateBuilder = Annotated[Builder, provide(lambda request: request.app.state.builder)]

Sandboxes = Annotated[SandboxService, _service(lambda services: services.sandboxes)]
Lifecycle = Annotated[LifecycleService, _service(lambda services: services.lifecycle)]
Operations = Annotated[OperationService, _service(lambda services: services.operations)]
Notifier = Annotated[Notifications, _service(lambda services: services.notifications)]
Events = Annotated[EventService, _service(lambda services: services.events)]
Guests = Annotated[GuestService, _service(lambda services: services.guests)]
Sessions = Annotated[SessionService, _service(lambda services: services.sessions)]
Commands = Annotated[CommandService, _service(lambda services: services.commands)]
Ports = Annotated[PortService, _service(lambda services: services.ports)]
Snapshots = Annotated[SnapshotService, _service(lambda services: services.snapshots)]
Volumes = Annotated[VolumeService, _service(lambda services: services.volumes)]
VolumeFiles = Annotated[VolumeFileService, _service(lambda services: services.volume_files)]
Templates = Annotated[TemplateService, _service(lambda services: services.templates)]
Builds = Annotated[BuildService, _service(lambda services: services.builds)]
Secrets = Annotated[SecretService, _service(lambda services: services.secrets)]
Egress = Annotated[EgressService, _service(lambda services: services.egress)]
Tenancy = Annotated[TenancyService, _service(lambda services: services.tenancy)]
ApiKeys = Annotated[ApiKeyService, _service(lambda services: services.api_keys)]
Tokens = Annotated[TokenService, _service(lambda services: services.tokens)]
Nodes = Annotated[NodeService, _service(lambda services: services.nodes)]
Pools = Annotated[PoolService, _service(lambda services: services.pools)]
Garbage = Annotated[GarbageCollector, _service(lambda services: services.garbage)]
MetricGauges = Annotated[Gauges, _service(lambda services: services.gauges)]


class PrefetchedSandbox(NamedTuple):
    record: SandboxRecord
    read_at: float


@dataclass
class SandboxReader:
    _request: Request

    async def get(self, sandbox_id: str) -> SandboxRecord:
        """Uses the record that was read with the key, unless the request's body has taken long since."""
        state = self._request.state
        prefetched: PrefetchedSandbox | None = getattr(state, "prefetched", None)
        is_fresh = prefetched and time.monotonic() < prefetched.read_at + _PREFETCHED_FOR_S
        if prefetched and is_fresh and prefetched.record.id == sandbox_id.lower():
            tracing.add_ids(sandbox_id=prefetched.record.id)
            return prefetched.record
        services: Services = self._request.app.state.services
        return await services.sandboxes.get(state.caller, sandbox_id)


PathSandbox = Annotated[SandboxReader, provide(SandboxReader)]


@dataclass
class IdempotencyHeader:
    request: Request
    idempotency_key: Annotated[
        str | None, Header(description="A repeat within 24 hours gets the first request's ids.")
    ] = None

    def key(self, body: BaseModel | None = None) -> IdempotencyKey | None:
        request, text = self.request, self.idempotency_key
        if text is None:
            return None
        if not re.fullmatch(rf"[\t -~]{{1,{limits.MAX_IDEMPOTENCY_KEY_CHARS}}}", text):
            raise InvalidRequest(
                f"Idempotency-Key must be 1 to {limits.MAX_IDEMPOTENCY_KEY_CHARS} printable ASCII characters",
                field="Idempotency-Key",
            )
        caller, route = request.state.caller, f"{request.method} {request.scope['route'].path}"
        # Without defaults, so that a field added in a later release changes no stored digest.
        # Without logins, since not even a password's digest is stored.
        fields = body.model_dump(exclude_defaults=True, exclude={"logins"}) if body else None
        digest = digest_of([request.path_params, fields])
        return IdempotencyKey(caller.organization_id, caller.project_id, route, text, digest)


@dataclass
class PreferHeader:
    """Waits for operations for as long as the request prefers."""

    notifications: Notifier
    prefer: Annotated[
        str | None, Header(description="`wait=SECONDS` for the operation to end, or `respond-async`.")
    ] = None

    async def wait(self, operation: OperationRecord, default_s: int) -> OperationRecord:
        return await self.notifications.wait(operation, wait_s(self.prefer, default_s))

    async def wait_all(self, batch: list[OperationRecord]) -> list[OperationRecord]:
        return await self.notifications.wait_all(batch, wait_s(self.prefer, limits.DEFAULT_WAIT_S))

    async def accepted(self, operation: OperationRecord) -> responses.Accepted:
        """Returns the 202 response, or raises the error of an operation that the worker refused."""
        # A build takes minutes, and the response says where to follow it.
        operation = await self.wait(operation, 0 if operation.arguments.build_id else limits.DEFAULT_WAIT_S)
        if operation.error and isinstance(error := operation.error.to_exception(), REFUSALS):
            raise error
        return responses.Accepted.of(operation)


Idempotency = Annotated[IdempotencyHeader, construct(IdempotencyHeader)]
Prefer = Annotated[PreferHeader, construct(PreferHeader)]


def wait_s(prefer: str | None, default_s: int) -> int:
    """Parses a Prefer header. By RFC 7240, preferences that are not understood are ignored."""
    if match := re.search(r'\bwait\s*=\s*"?([0-9]{1,9})\b', prefer or "", re.IGNORECASE):
        return min(int(match[1]), limits.MAX_WAIT_S)
    return 0 if "respond-async" in (prefer or "").lower() else default_s
