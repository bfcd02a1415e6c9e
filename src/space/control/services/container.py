"""Builds all the services of one process."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from space.control.activity import ActivityTracker
from space.control.audit_log import AuditLog
from space.control.cluster.membership import Membership
from space.control.controllers.build_recovery import BuildRecovery
from space.control.controllers.garbage import GarbageCollector
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet
from space.control.gauges import Gauges
from space.control.loops import logging_failure
from space.control.notifications import Notifications
from space.control.request_rates import RequestRates
from space.control.scheduler.interface import Scheduler
from space.control.services.api_keys import ApiKeyService
from space.control.services.base import Driver
from space.control.services.build_steps import BuildStepRouter
from space.control.services.builds import BuildService
from space.control.services.commands import CommandService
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
from space.control.session_backlog import SessionBacklog
from space.model.mirrors import Mirrors
from space.settings import Settings

_FLUSH_WITHIN_S = 5

logger = logging.getLogger(__name__)


class Services:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        notifications: Notifications,
        activity: ActivityTracker,
        fleet: Fleet,
        driver: Driver,
        gateways: Gateways,
        membership: Membership | None = None,
        scheduler: Scheduler | None = None,
        garbage: GarbageCollector | None = None,
    ) -> None:
        """A data plane has none of the last three, and a single host no membership."""
        self.notifications = notifications
        self.garbage = garbage
        self.audit_log = AuditLog(database)
        self.request_rates = RequestRates(database, is_shared=not fleet.single_node)
        self.egress = EgressService(
            database, gateways, settings.egress_limits, settings.package_mirrors or Mirrors()
        )
        self.sandboxes = SandboxService(
            database, fleet, driver, notifications, self.egress, settings.runtime_alias
        )
        self.lifecycle = LifecycleService(database, fleet, driver, self.egress, settings.runtime_alias)
        self.operations = OperationService(database, notifications)
        self.events = EventService(database, notifications)
        self.guests = GuestService(database, fleet, driver, notifications, activity)
        fleet.wake_for_call = self.guests.wake_if_suspended_for_memory
        self.session_backlog = SessionBacklog(database)
        self.sessions = SessionService(
            database, notifications, self.sandboxes, self.guests, self.session_backlog
        )
        self.commands = CommandService(database, self.guests)
        self.ports = PortService(database, notifications, self.sandboxes)
        self.snapshots = SnapshotService(database, notifications)
        self.volumes = VolumeService(database, notifications)
        self.volume_files = VolumeFileService(
            database, self.sandboxes, self.lifecycle, self.operations, self.guests
        )
        self.build_steps = BuildStepRouter(database, fleet)
        self.templates = TemplateService(database, notifications, self.build_steps, settings.default_registry)
        self.builds = BuildService(database, notifications, self.build_steps)
        self.build_recovery = BuildRecovery(database, self.lifecycle, driver.drive)
        self.secrets = SecretService(database, gateways, self.sandboxes)
        self.tenancy = TenancyService(database, self.audit_log)
        self.api_keys = ApiKeyService(database, notifications, self.tenancy)
        self.tokens = TokenService(database)
        self.nodes = NodeService(database, fleet, membership)
        self.pools = PoolService(database, fleet, scheduler, settings)
        self.gauges = Gauges(database, fleet, scheduler, settings)
        self.readiness_checks: dict[str, Callable[[], Awaitable[object]]] = {"database": database.now}
        # A cluster's nodes do not count: they could not join through an api that waited for them.
        if fleet.single_node:
            self.readiness_checks["worker"] = fleet.records

    async def flush(self) -> None:
        """Writes what requests have left in memory, before the process exits."""
        with logging_failure("cannot write the last records"):
            try:
                async with asyncio.timeout(_FLUSH_WITHIN_S):
                    await self.audit_log.flush()
                    await self.session_backlog.flush()
            except TimeoutError:
                logger.warning("the database did not take the last records in time")
