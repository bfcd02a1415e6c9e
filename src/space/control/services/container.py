"""All the services of one process. `space.control.bootstrap` builds them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from space.control.controllers.build_recovery import BuildRecovery
from space.control.gauges import Gauges
from space.control.services.api_keys import ApiKeyService
from space.control.services.build_steps import BuildStepRouter
from space.control.services.builds import BuildService
from space.control.services.egress import EgressService
from space.control.services.events import EventService
from space.control.services.garbage import GarbageService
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
from space.control.tenancy.audit_log import AuditLog


@dataclass(frozen=True)
class Services:
    sandboxes: SandboxService
    lifecycle: LifecycleService
    operations: OperationService
    events: EventService
    guests: GuestService
    sessions: SessionService
    ports: PortService
    snapshots: SnapshotService
    volumes: VolumeService
    volume_files: VolumeFileService
    templates: TemplateService
    builds: BuildService
    build_steps: BuildStepRouter
    build_recovery: BuildRecovery
    secrets: SecretService
    egress: EgressService
    tenancy: TenancyService
    api_keys: ApiKeyService
    tokens: TokenService
    audit_log: AuditLog
    nodes: NodeService
    pools: PoolService
    garbage: GarbageService
    gauges: Gauges
    readiness_checks: dict[str, Callable[[], Awaitable[object]]]
