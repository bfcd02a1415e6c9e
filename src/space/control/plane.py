"""The control plane's parts, and the loops that keep them going."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from space.control import sandboxes
from space.control.activity import Activity
from space.control.collector import Collector
from space.control.database import Database
from space.control.egress.gateways import Gateways
from space.control.idle import Reviewer
from space.control.news import News
from space.control.observer import Observer
from space.control.reconciler import Reconciler
from space.control.sandboxes import Sandbox
from space.control.substrates.interface import Substrate
from space.control.tenants import Caller
from space.model.egress.policy import Bounds, Policy
from space.model.mirrors import Mirrors
from space.model.template import Manifest
from space.settings import Settings
from space.tasks import Tasks


@dataclass(frozen=True)
class ControlPlane:
    database: Database
    substrate: Substrate
    reconciler: Reconciler
    gateways: Gateways
    news: News
    activity: Activity
    runtime_aliases: Mapping[str, str]
    bounds: Bounds
    mirrors: Mirrors

    @classmethod
    @asynccontextmanager
    async def running(
        cls, database: Database, substrate: Substrate, settings: Settings
    ) -> AsyncIterator[Self]:
        tasks, news, activity = Tasks(), News(database), Activity()
        gateways = Gateways(settings, database, substrate.listen, tasks)
        reconciler = Reconciler(database, substrate, gateways, news, activity, tasks)
        observer = Observer(database, substrate, gateways, news, timedelta(days=settings.egress_log_days))
        reviewer = Reviewer(database, substrate, activity, reconciler.drive, tasks)
        try:
            for part in (
                substrate,
                news,
                reconciler,
                observer,
                gateways,
                reviewer,
                Collector(database, substrate, news),
            ):
                tasks.start(part.run(), type(part).__name__)
            yield cls(
                database,
                substrate,
                reconciler,
                gateways,
                news,
                activity,
                settings.runtime_alias,
                settings.egress_bounds,
                settings.package_mirrors or Mirrors(),
            )
        finally:
            await tasks.aclose()

    async def sandbox(self, caller: Caller, sandbox_id: str) -> Sandbox:
        async with self.database.connection() as connection:
            return await sandboxes.get(connection, caller.organization_id, sandbox_id)

    async def reread(self, sandbox: Sandbox) -> Sandbox:
        return await self.sandbox(Caller(sandbox.organization_id, sandbox.project_id), sandbox.id)

    def policy_to_store(self, asked: Policy | None, template: Manifest) -> dict[str, Any] | None:
        """A template's default is not refused: the gateway holds it to the operator's bounds all the same."""
        if not asked:
            return template.network_policy and Policy.model_validate(template.network_policy).model_dump()
        self.bounds.admit(asked)
        return asked.model_dump()
