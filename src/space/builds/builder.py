"""Accepts builds, and runs each in this process."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self
from uuid import UUID

from space.builds import stock
from space.builds.job import Job
from space.builds.log import BuildLog
from space.builds.recovery import Recovery
from space.builds.requests import BuildRequest, FromArchive, FromDockerfile, FromImage, FromSandbox, FromSteps
from space.builds.workspace import BuildWorkspace
from space.control.db import builds, idempotency, images, quotas, templates
from space.control.plane import ControlPlane
from space.control.records.builds import BuildRecord, BuildState
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.services import creation, lifecycle
from space.control.services.creation import AwaitedBuild, NewBuild, SandboxRequest
from space.model import dockerfile, limits
from space.model.dockerfile.platforms import check_platform
from space.model.errors import Conflict, InvalidRequest, OperationFailed, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.model.images import ImageName
from space.model.template import names_image
from space.model.tenancy import Quota
from space.settings import Settings
from space.tasks import Tasks, first_of

_DELETED_WITHIN_S = 10
_STOP_WITHIN_S = 5
_IMPORT_WITHIN_S = 6 * 3600  # With its wait for a turn.
_CHECK_EVERY_S = 0.5
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

logger = logging.getLogger(__name__)


class Builder:
    def __init__(self, plane: ControlPlane, settings: Settings) -> None:
        self._plane = plane
        self._settings = settings
        self._jobs = Tasks()
        self._recovery = Recovery(plane)
        self._sweeps = Tasks()
        self._import_slots: defaultdict[UUID, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, limits.MAX_BUILDS_AT_ONCE)
        )

    @classmethod
    @asynccontextmanager
    async def running(cls, plane: ControlPlane, settings: Settings) -> AsyncIterator[Self]:
        builder = cls(plane, settings)
        if plane.fleet.single_node:
            await builder._recovery.fail_predecessors()
        if settings.api_role == "all":
            builder._sweeps.start(builder._recovery.run(), "abandoned builds")
        try:
            yield builder
        finally:
            await builder.stop()

    async def stop(self) -> None:
        """Fails this api's builds while their followers are still connected. The next api deletes their
        sandboxes.
        """
        with suppress(ServiceUnavailable, TimeoutError):
            async with asyncio.timeout(_STOP_WITHIN_S):
                await self._sweeps.aclose()
                await self._jobs.aclose()
                async with self._plane.database.connection() as connection:
                    await builds.fail_abandoned(
                        connection, await builds.list_ids_for_runner(connection, self._recovery.runner)
                    )

    async def start(
        self,
        caller: Caller,
        request: BuildRequest,
        key: IdempotencyKey | None,
        *,
        is_stock: bool = False,
        build_id: str | None = None,
    ) -> BuildRecord:
        """Checks the request as far as is possible at once, and starts the build in the background."""
        parsed, build_id = await self._check(caller, request), build_id or IdKind.BUILD.new()
        async with self._plane.database.transaction() as connection:
            if first_id := await idempotency.claim(connection, key, build_id):
                return await builds.get(connection, caller.organization_id, first_id)
            build = await builds.insert(
                connection,
                caller.organization_id,
                build_id,
                request.template,
                is_stock,
                self._recovery.runner,
            )
            await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
        if build.id == build_id:
            self._launch(caller, build_id, request, parsed)
        return build

    async def create(
        self, caller: Caller, request: SandboxRequest, count: int | None, key: IdempotencyKey | None
    ) -> list[OperationRecord]:
        """Creates sandboxes, which wait for a build if this is the first use of their stock template or
        image.
        """
        if not request.image:
            awaited = await self.stock_build(caller, request.template or "")
            return await creation.create(self._plane, caller, replace(request, awaited=awaited), count, key)
        new = NewBuild(IdKind.BUILD.new(), self._recovery.runner)
        created = await creation.create(self._plane, caller, replace(request, new_build=new), count, key)
        if created[0].arguments.build_id == new.id:
            build = BuildRequest(
                request.image.reference,
                FromImage(request.image.text),
                logins=request.image.logins,
                # Its CMD is often a shell or a server, and the sandbox is for the caller's own commands.
                start=[],
                runtime=request.runtime,
                timeout_s=_IMPORT_WITHIN_S,
            )
            self._launch(caller, new.id, build, None)
        return created

    async def stock_build(self, caller: Caller, template: str) -> AwaitedBuild | None:
        """The build to wait for, if this is a stock template that the organization does not have yet."""
        if (name := template.removesuffix(":latest")) not in stock.DESCRIPTIONS:
            return None
        with suppress(InvalidRequest):
            async with self._plane.database.connection() as connection:
                await templates.resolve(connection, name, caller.organization_id)
            return None
        build = await self.start(caller, request := stock.request_for(name), None, is_stock=True)
        return AwaitedBuild(build.id, request.resources)

    async def wait_built(self, caller: Caller, build_id: str) -> None:
        while True:
            async with self._plane.database.connection() as connection:
                build = await builds.get(connection, caller.organization_id, build_id)
            if build.failure:
                raise OperationFailed(build.failure)
            if build.digest:
                return
            await asyncio.sleep(_CHECK_EVERY_S)

    async def cancel(self, organization_id: UUID, build_id: str) -> BuildRecord:
        """Marks the build as canceled. The api that runs it notices within about a second."""
        async with self._plane.database.connection() as connection:
            await builds.get(connection, organization_id, build_id)
            await builds.finish(
                connection, build_id, BuildState.CANCELED, None, Conflict("the build was canceled")
            )
            return await builds.get(connection, organization_id, build_id)

    async def _check(self, caller: Caller, request: BuildRequest) -> dockerfile.Dockerfile | None:
        plane, parsed = self._plane, None
        upload: str | None = None
        for policy in filter(None, (request.policy, request.default_policy)):
            async with plane.database.connection() as connection:
                await plane.admit(connection, policy)
        plane.fleet.choose_runtime(request.runtime, plane.runtime_aliases)
        match request.source:
            case FromDockerfile(text, upload, args, target, platform):
                check_platform(platform, self._architecture)
                parsed = await asyncio.to_thread(dockerfile.parse, text, args, self._architecture, target)
            case FromArchive(upload):
                pass
            case FromImage(name) | FromSteps(name, False):
                ImageName.parse(name, self._settings.default_registry)
            case FromSandbox(sandbox_id):
                await plane.sandbox(caller, sandbox_id)
        if upload and not await plane.build_steps.has_blob(caller.organization_id, upload):
            raise InvalidRequest(f"there is no upload {upload}; one is kept for a day")
        return parsed

    @property
    def _architecture(self) -> str:
        known = (status.environment for status in self._plane.fleet.environments)
        return _ARCHITECTURES[next(filter(None, known)).guest.architecture]

    def _launch(
        self, caller: Caller, build_id: str, request: BuildRequest, parsed: dockerfile.Dockerfile | None
    ) -> None:
        workspace = BuildWorkspace(
            self._plane, caller, build_id, request, BuildLog(self._plane.database, build_id)
        )
        self._jobs.start(self._run(workspace, parsed), f"build {build_id}")

    async def _with_import_slot(self, workspace: BuildWorkspace, work: Callable[[], Awaitable[str]]) -> str:
        """Makes an import wait for a free slot. Other builds are refused at the limit instead."""
        if not names_image(workspace.request.template):
            return await work()
        if (slots := self._import_slots[workspace.caller.organization_id]).locked():
            workspace.log.say("Waiting for other imports to end")
        async with slots:
            return await work()

    async def _run(self, workspace: BuildWorkspace, parsed: dockerfile.Dockerfile | None) -> None:
        job = Job(workspace, self._settings, self._architecture, partial(self._wait_stock, workspace))
        digest, error = None, None
        try:
            async with asyncio.timeout(workspace.request.timeout_s):
                digest = await first_of(
                    self._with_import_slot(workspace, partial(job.run, parsed)), workspace.log.run()
                )
        except SpaceError as failure:
            error = failure
        except TimeoutError:
            error = OperationFailed(f"the build did not finish within {workspace.request.timeout_s:g} s")
        except Exception:
            logger.exception("build %s failed", workspace.build_id)
            error = SpaceError("the build failed; the api's log has the details")
        # If the database is unavailable, the sweep fails the build.
        with suppress(ServiceUnavailable):
            deletions = await lifecycle.delete_helpers(self._plane, workspace.build_id)
            await self._plane.notifications.wait_all(deletions, _DELETED_WITHIN_S)
            await workspace.log.write()
            try:
                await self._finish(workspace, digest, error)
            except SpaceError as failure:
                await self._finish(workspace, None, failure)
        self._plane.notifications.publish()

    async def _finish(self, workspace: BuildWorkspace, digest: str | None, error: SpaceError | None) -> None:
        state = BuildState.SUCCEEDED if digest else BuildState.FAILED
        async with self._plane.database.transaction() as connection:
            if not await builds.finish(connection, workspace.build_id, state, digest, error):
                return
            await builds.mark_cleaned_up(connection, workspace.build_id)
            if not digest:
                return
            owner, template = workspace.caller.organization_id, workspace.request.template
            if names_image(template) and isinstance(source := workspace.request.source, FromImage):
                image = ImageName.parse(source.name, self._settings.default_registry)
                await images.upsert(connection, owner, image, digest)
            else:
                name = template.partition(":")[0]
                for tagged in (template, *(f"{name}:{tag}" for tag in workspace.request.more_tags)):
                    await templates.add_tag(connection, owner, tagged, digest)
            await quotas.enforce(connection, owner, Quota.STORAGE)

    async def _wait_stock(self, workspace: BuildWorkspace, template: str) -> None:
        if awaited := await self.stock_build(workspace.caller, template):
            workspace.log.say(f"  waiting for {awaited.build_id}, the first build of {template}")
            await self.wait_built(workspace.caller, awaited.build_id)
