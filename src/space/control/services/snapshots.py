"""Reads and deletes snapshots, and gives them the aliases by which E2B's API names them."""

from dataclasses import dataclass, replace

from space.control.db import snapshots, templates
from space.control.notifications import Notifications
from space.control.records.callers import Caller
from space.control.records.snapshots import DescribedSnapshot, SnapshotRecord
from space.control.services.base import Service, query
from space.model.errors import InvalidRequest
from space.model.template import STOCK_NAMES


@dataclass
class SnapshotService(Service):
    _notifications: Notifications

    get = query(snapshots.get)
    list_page = query(snapshots.list_page)
    list_checkpoints = query(snapshots.list_checkpoints)

    async def describe(
        self, caller: Caller, snapshot_id: str, sandbox_id: str | None = None
    ) -> DescribedSnapshot:
        async with self._database.transaction() as connection:
            return await snapshots.describe(connection, caller, snapshot_id, sandbox_id)

    async def delete(self, caller: Caller, snapshot_id: str) -> None:
        async with self._database.transaction() as connection:
            await snapshots.delete(connection, caller, snapshot_id)
        self._notifications.publish()

    async def require_no_template(self, caller: Caller, name: str) -> None:
        """Refuses an alias that would hide a template."""
        variants = await self._database.run(templates.list_variants, caller.organization_id, name=name)
        if variants or name in STOCK_NAMES:
            raise InvalidRequest(f"{name} is a template's name, and a snapshot would hide that")

    async def set_alias(self, caller: Caller, snapshot_id: str, alias: str | None) -> SnapshotRecord:
        """Gives a new snapshot its alias, and deletes the one that had it."""
        async with self._database.transaction() as connection:
            snapshot = await snapshots.get(connection, caller, snapshot_id)
            if alias:
                await snapshots.move_alias(connection, snapshot, alias)
        self._notifications.publish()
        return replace(snapshot, alias=alias)
