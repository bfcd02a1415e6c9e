"""Builds' records, logs, cache and uploads. `space.builds` runs the builds."""

import asyncio
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from uuid import UUID

from space.control.db import (
    build_cache,
    build_logs,
    builds,
    idempotency,
    images,
    pending_uploads,
    quotas,
    snapshots,
    templates,
)
from space.control.db.database import Connection
from space.control.notifications import Notifications, Subscription
from space.control.records.builds import (
    BuildRecord,
    BuildState,
    ImportStatus,
    PendingBuild,
    PendingUpload,
    SavedDockerfile,
)
from space.control.records.callers import Caller, IdempotencyKey, PageRequest
from space.control.records.templates import ImageRequest, VariantRecord
from space.control.services.base import Service, query
from space.control.services.build_steps import BuildStepRouter
from space.control.services.sandboxes import NewBuild, SandboxRequest, with_image
from space.control.services.templates import add_tags
from space.model.errors import Conflict, InvalidRequest, NotFound, OperationFailed, SpaceError
from space.model.ids import IdKind
from space.model.images import ImageName
from space.model.sandbox_names import NAME_TAKEN
from space.model.template import STOCK_NAMES
from space.model.tenancy import Quota

_CHECK_EVERY_S = 0.5


@dataclass
class BuildService(Service):
    _notifications: Notifications
    _build_steps: BuildStepRouter

    list_page = query(builds.list_page)
    get_dockerfile = query(builds.get_dockerfile)
    append_log = query(build_logs.append)
    list_log_lines = query(build_logs.list_lines)
    find_cached = query(build_cache.find)
    cache = query(build_cache.upsert)
    find_pending = query(pending_uploads.find_build)
    find_upload = query(pending_uploads.find_upload)
    get_upload_digests = query(pending_uploads.get_digests)

    def __post_init__(self) -> None:
        self._followers: dict[asyncio.Event, tuple[Caller, str]] = {}

    async def get(self, caller: Caller, build_id: str) -> BuildRecord:
        build_id = IdKind.BUILD.parse(build_id, "build_id")
        return await self._database.run(builds.get, caller.organization_id, build_id)

    async def create(
        self,
        caller: Caller,
        new: NewBuild,
        template: str,
        is_stock: bool,
        key: IdempotencyKey | None,
        *,
        may_replace: bool,
        dockerfile: SavedDockerfile | None,
    ) -> BuildRecord:
        """Returns an earlier build if the request is a repeat, or the stock template is being built."""
        owner = caller.organization_id
        async with self._database.transaction() as connection:
            if earlier_id := await idempotency.claim(connection, key, new.id):
                return await builds.get(connection, owner, earlier_id)
            if not may_replace:
                if any(each.template == template for each in await builds.lock_unfinished(connection, owner)):
                    raise Conflict(f"{template} is being built already", field="template", reason=NAME_TAKEN)
                await _require_new_name(connection, owner, template)
            build = await builds.insert(connection, owner, new.id, template, is_stock, new.runner)
            if dockerfile:
                await builds.save_dockerfile(connection, build, dockerfile)
            await quotas.enforce(connection, owner, Quota.STORAGE)
        return build

    async def keep_waiting(self, owner: UUID, build_ids: list[str]) -> list[BuildRecord]:
        """Renews these builds' heartbeat. Returns the organization's unfinished builds, oldest first."""
        async with self._database.connection() as connection:
            await builds.keep_alive(connection, build_ids)
            return await builds.list_unfinished(connection, owner)

    async def create_import(
        self, caller: Caller, image: ImageRequest, new: NewBuild, key: IdempotencyKey | None
    ) -> ImportStatus:
        """Inserts the build `new`, unless the image has been imported or is being imported."""
        async with self._database.transaction() as connection:
            own_id = await idempotency.claim(connection, key, new.id) or new.id
            if own_id != new.id:
                with suppress(NotFound):  # The first request needed no build of its own.
                    earlier = await builds.get(connection, caller.organization_id, own_id)
                    return ImportStatus(build_id=earlier.id)
            found = await with_image(connection, caller, SandboxRequest(image=image, new_build=new))
            if not found.awaited:
                await images.mark_used(connection, caller.organization_id, image.name)
                return ImportStatus(found.digest)
            await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
        return ImportStatus(build_id=found.awaited.build_id, is_shared=found.awaited.build_id != new.id)

    async def succeed(
        self, caller: Caller, build_id: str, digest: str, names: list[str] | ImageName, *, may_replace: bool
    ) -> None:
        """Ends the build and names its template, unless the build has been canceled."""
        async with self._database.transaction() as connection:
            if await builds.finish(connection, build_id, BuildState.SUCCEEDED, digest, None):
                await builds.mark_cleaned_up(connection, build_id)
                if isinstance(names, ImageName):
                    await images.upsert(connection, caller.organization_id, names, digest)
                    await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
                else:
                    await add_tags(connection, caller, names, digest, may_replace=may_replace)
        self._notifications.publish(build_id)

    async def fail(self, build_id: str, error: SpaceError) -> None:
        async with self._database.transaction() as connection:
            if await builds.finish(connection, build_id, BuildState.FAILED, None, error):
                await builds.mark_cleaned_up(connection, build_id)
        self._notifications.publish(build_id)

    async def cancel(self, caller: Caller, build_id: str) -> BuildRecord:
        """Marks the build as canceled. The api that runs it notices within about a second."""
        build, error = await self.get(caller, build_id), Conflict("the build was canceled")
        async with self._database.connection() as connection:
            await builds.finish(connection, build.id, BuildState.CANCELED, None, error)
            return await builds.get(connection, caller.organization_id, build.id)

    async def wait_succeeded(self, caller: Caller, build_id: str) -> None:
        while not (build := await self.get(caller, build_id)).digest:
            if build.failure:
                raise OperationFailed(build.failure)
            await asyncio.sleep(_CHECK_EVERY_S)

    async def read_log(
        self, caller: Caller, build_id: str, after: int
    ) -> tuple[BuildRecord, list[tuple[int, str]]]:
        """Reads the build before its next log entries, so that one which has ended lacks none."""
        async with self._database.connection() as connection:
            build = await builds.get(connection, caller.organization_id, build_id)
            return build, await build_logs.list_entries(connection, build_id, after)

    @contextmanager
    def following(self, caller: Caller, build_id: str) -> Iterator[Subscription]:
        """Registers a stream of the build's log, for `wait_followers`. It hears of an end in this api."""
        self._followers[has_left := asyncio.Event()] = caller, build_id
        try:
            with self._notifications.subscribe(build_id) as ending:
                yield ending
        finally:
            del self._followers[has_left]
            has_left.set()

    async def wait_followers(self) -> None:
        """Waits until those who follow a build that has ended have been sent its end."""
        for has_left, (caller, build_id) in list(self._followers.items()):
            with suppress(NotFound):
                if (await self.get(caller, build_id)).completed_at:
                    await has_left.wait()

    async def get_history(
        self, caller: Caller, name: str
    ) -> tuple[list[VariantRecord], list[PendingBuild], list[BuildRecord]]:
        owner = caller.organization_id
        async with self._database.connection() as connection:
            return (
                await templates.list_variants(connection, owner, name=name),
                await pending_uploads.list_builds(connection, owner, name),
                await builds.list_for_template(connection, owner, name),
            )

    async def announce(
        self, caller: Caller, name: str, tags: list[str], resources: dict[str, int]
    ) -> PendingBuild:
        """Records a build that starts once its files have been uploaded."""
        async with self._database.connection() as connection:
            if await snapshots.list_checkpoints(connection, caller, PageRequest(1), name):
                raise InvalidRequest(f"{name} is a snapshot's name; delete that first")
            return await pending_uploads.insert_build(
                connection, caller.organization_id, name, tags, resources
            )

    async def announce_upload(self, caller: Caller, key: str) -> tuple[PendingUpload, bool]:
        """Returns the upload, and whether a node has its content already."""
        owner = caller.organization_id
        upload = await self._database.run(pending_uploads.upsert_upload, owner, key)
        return upload, bool(upload.digest and await self._build_steps.has_blob(owner, upload.digest))

    async def upload(self, caller: Caller, parts: AsyncIterable[bytes]) -> str:
        """Stores a build context or an archive, and returns its digest."""
        return await self._build_steps.put_blob(caller.organization_id, parts)

    async def upload_announced(self, upload: PendingUpload, parts: AsyncIterable[bytes]) -> None:
        digest = await self._build_steps.put_blob(upload.organization_id, parts)
        await self._database.run(pending_uploads.update_digest, upload, digest)


async def _require_new_name(connection: Connection, owner: UUID, template: str) -> None:
    """Raises Conflict if `NAME:TAG` means something to the organization, even a template not yet built."""
    name, _, tag = template.partition(":")
    tagged = [
        each for each in await templates.list_variants(connection, owner, name=name) if tag in each.tags
    ]
    if any(each.is_own for each in tagged):
        raise Conflict(f"there is already a template {template}", field="template", reason=NAME_TAKEN)
    if tagged or (name in STOCK_NAMES and tag == "latest"):
        raise Conflict(f"the template {template} comes with the server", field="template", reason=NAME_TAKEN)
