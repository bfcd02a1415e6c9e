"""Names, tags and deletes an organization's templates, and moves them between installations."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from space.control.db import build_cache, builds, images, pending_uploads, quotas, snapshots, templates
from space.control.db.database import Connection
from space.control.notifications import Notifications
from space.control.records.callers import Caller, PageRequest
from space.control.records.templates import VariantRecord, image_name_and_tag
from space.control.services.base import Service, query
from space.control.services.build_steps import BuildStepRouter
from space.model import limits
from space.model.errors import Conflict, InvalidRequest, NotFound
from space.model.images import ImageName
from space.model.template import STOCK_NAMES, Manifest, Reference, names_image
from space.model.tenancy import Quota
from space.model.text import printable


@dataclass
class TemplateService(Service):
    _notifications: Notifications
    _build_steps: BuildStepRouter
    _default_registry: str | None

    get_manifest = query(templates.get_manifest)
    list_variants = query(templates.list_variants)
    list_own_names = query(templates.list_own_names)
    resolve = query(templates.resolve)
    store_unnamed = query(templates.upsert_unnamed)

    async def find_manifest(self, caller: Caller, reference: str) -> Manifest | None:
        with suppress(InvalidRequest):
            return (await self.resolve(reference, caller.organization_id))[1]
        return None

    async def get_variants(self, caller: Caller, text: str) -> tuple[str, list[VariantRecord]]:
        """Returns the full name of a template or an image, and its variants."""
        if names_image(text):
            name, _ = image_name_and_tag(ImageName.parse(text, self._default_registry))
        else:
            name = Reference.parse(text).name
        variants = await self.list_variants(caller.organization_id, name=name)
        if not variants and name not in STOCK_NAMES:
            raise NotFound(f"there is no template {name}")
        return name, variants

    async def tag(self, caller: Caller, reference: str, new_reference: str) -> str:
        """Gives a template another `NAME:TAG`, and returns its digest."""
        async with self._database.transaction() as connection:
            digest, _ = await templates.resolve(connection, reference, caller.organization_id)
            await add_tags(connection, caller, [new_reference], digest)
        return digest

    async def tag_digest(self, caller: Caller, digest: str, references: list[str]) -> None:
        """The digest must come from the caller's own templates or builds."""
        async with self._database.transaction() as connection:
            await add_tags(connection, caller, references, digest)

    async def delete_tags(self, caller: Caller, references: list[str]) -> None:
        async with self._database.transaction() as connection:
            for reference in references:
                await templates.delete(connection, caller.organization_id, reference)
        self._notifications.publish()

    async def delete(self, caller: Caller, text: str) -> None:
        """Deletes a template or, failing that, the imported image of that name."""
        async with self._database.transaction() as connection:
            try:
                if names_image(text):
                    raise NotFound(f"there is no template {printable(text.partition('@')[0])}")
                await templates.delete(connection, caller.organization_id, text)
            except (NotFound, InvalidRequest):
                # `python` alone means the stock template, built or not.
                if text in STOCK_NAMES or not await self._delete_image(connection, caller, text):
                    raise
        self._notifications.publish()

    async def delete_snapshots_or_template(self, caller: Caller, id_or_alias: str, reference: str) -> bool:
        """Deletes the matching snapshots, or else the template. Returns False if there is neither."""
        owner = caller.organization_id
        async with self._database.transaction() as connection:
            every = PageRequest(limits.MAX_SNAPSHOTS)
            if matching := await snapshots.list_checkpoints(connection, caller, every, id_or_alias):
                for snapshot in matching:
                    await snapshots.delete(connection, caller, snapshot.id)
            else:
                is_whole = ":" not in reference
                had_pending = is_whole and await pending_uploads.delete_builds(connection, owner, reference)
                try:
                    await templates.delete(connection, owner, reference)
                except (NotFound, InvalidRequest):
                    if not had_pending:
                        return False
        self._notifications.publish()
        return True

    async def prune(self, caller: Caller, unused_for: timedelta | None) -> list[str]:
        """Returns the imported images that it removed."""
        owner = caller.organization_id
        async with self._database.transaction() as connection:
            if running := await builds.list_unfinished(connection, owner):
                raise Conflict(f"{running[0].template} is being built, and may need what this would remove")
            removed = await images.untag_unused(connection, owner, unused_for) if unused_for else []
            await templates.delete_untagged(connection, owner)
            await build_cache.delete(connection, owner)
        await self._build_steps.forget_blobs(owner)
        self._notifications.publish()
        return removed

    async def publish(self, caller: Caller, reference: str) -> str:
        """Copies a template to the object store for other installations, and returns its digest."""
        digest, _ = await self.resolve(reference, caller.organization_id)
        await self._build_steps.publish_template(caller.organization_id, digest)
        return digest

    async def register(self, caller: Caller, reference: str, digest: str, bucket: str) -> None:
        """Imports a template that another installation has published."""
        owner = caller.organization_id
        manifest = await self._build_steps.import_template(owner, digest, bucket)
        async with self._database.transaction() as connection:
            await templates.require_room_for_tag(connection, owner, reference)
            await templates.register(connection, {reference: digest}, {digest: manifest}, owner)
            await quotas.enforce(connection, owner, Quota.STORAGE)

    async def _delete_image(self, connection: Connection, caller: Caller, text: str) -> bool:
        try:
            image = ImageName.parse(text, self._default_registry)
        except InvalidRequest:
            return False
        all_tags = ":" not in text.rpartition("/")[2]
        return await images.delete(connection, caller.organization_id, image, all_tags=all_tags)


async def add_tags(
    connection: Connection, caller: Caller, references: list[str], digest: str, *, may_replace: bool = True
) -> None:
    for reference in references:
        await templates.add_tag(
            connection, caller.organization_id, reference, digest, may_replace=may_replace
        )
    await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
