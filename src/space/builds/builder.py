"""Accepts builds, and runs each in this process."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self

from space.builds import stock
from space.builds.job import Job
from space.builds.log import BuildLog
from space.builds.requests import BuildRequest, FromArchive, FromDockerfile, FromImage, FromSandbox, FromSteps
from space.builds.turns import BuildTurns
from space.builds.workspace import BuildServices, BuildWorkspace
from space.control.records.builds import BuildRecord, ImportStatus, SavedDockerfile
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.templates import ImageRequest
from space.control.services.sandboxes import AwaitedBuild, NewBuild, SandboxRequest
from space.model import dockerfile
from space.model.dockerfile.platforms import check_platform
from space.model.errors import InvalidRequest, OperationFailed, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.model.images import ImageName
from space.model.template import STOCK_NAMES, names_image
from space.settings import Settings
from space.tasks import Tasks, first_of

_DELETED_WITHIN_S = 10
_STOP_WITHIN_S = 5
_FINISH_ATTEMPTS = 30
_RETRY_AFTER_S = 1
_IMPORT_WITHIN_S = 6 * 3600
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

logger = logging.getLogger(__name__)


class Builder:
    def __init__(self, services: BuildServices, settings: Settings) -> None:
        self._services = services
        self._settings = settings
        self._jobs = Tasks()
        self._recovery = services.build_recovery
        self._sweeps = Tasks()
        self._turns = BuildTurns(services.builds, self._jobs)

    @classmethod
    @asynccontextmanager
    async def running(cls, services: BuildServices, settings: Settings) -> AsyncIterator[Self]:
        builder = cls(services, settings)
        if settings.api_role == "all":
            builder._sweeps.start(builder._recovery.run(), "abandoned builds")
        try:
            yield builder
        finally:
            await builder.stop()

    async def stop(self) -> None:
        """Fails this api's builds while their clients are connected. The next api deletes their sandboxes."""
        with suppress(ServiceUnavailable, TimeoutError):
            async with asyncio.timeout(_STOP_WITHIN_S):
                await self._sweeps.aclose()
                await self._jobs.aclose()
                await self._recovery.fail_own()
                await self._services.builds.wait_followers()

    async def start(
        self,
        caller: Caller,
        request: BuildRequest,
        key: IdempotencyKey | None,
        *,
        is_stock: bool = False,
        build_id: str | None = None,
        saved: SavedDockerfile | None = None,
    ) -> BuildRecord:
        """Checks the request as far as is possible at once, and starts the build in the background."""
        parsed = await self._check(caller, request)
        new = NewBuild(build_id or IdKind.BUILD.new(), self._recovery.runner)
        build = await self._services.builds.create(
            caller, new, request.template, is_stock, key, may_replace=request.may_replace, dockerfile=saved
        )
        if build.id == new.id:
            self._launch(caller, new.id, request, parsed)
        return build

    async def create(
        self, caller: Caller, request: SandboxRequest, count: int | None, key: IdempotencyKey | None
    ) -> list[OperationRecord]:
        """Creates sandboxes. At the first use of a stock template or an image, they wait for its build."""
        if not request.image:
            awaited = await self.stock_build(caller, request.template or "")
            return await self._services.sandboxes.create(
                caller, replace(request, awaited=awaited), count, key
            )
        new = NewBuild(IdKind.BUILD.new(), self._recovery.runner)
        created = await self._services.sandboxes.create(caller, replace(request, new_build=new), count, key)
        if created[0].arguments.build_id == new.id:
            self._launch(caller, new.id, _import_of(request.image), None)
        return created

    async def import_image(
        self, caller: Caller, image: ImageRequest, key: IdempotencyKey | None
    ) -> ImportStatus:
        """Starts or joins the same import as a create with that image does."""
        self._services.sandboxes.choose_runtime(None)  # A cluster with no node has no architecture yet.
        new = NewBuild(IdKind.BUILD.new(), self._recovery.runner)
        status = await self._services.builds.create_import(caller, image, new, key)
        if status.build_id == new.id:
            self._launch(caller, new.id, _import_of(image), None)
        return status

    async def stock_build(self, caller: Caller, template: str) -> AwaitedBuild | None:
        """Starts or joins the build of a stock template, if the organization does not have that yet."""
        name = template.removesuffix(":latest")
        if name not in STOCK_NAMES or await self._services.templates.find_manifest(caller, name):
            return None
        build = await self.start(caller, request := stock.request_for(name), None, is_stock=True)
        return AwaitedBuild(build.id, request.resources)

    async def _check(self, caller: Caller, request: BuildRequest) -> dockerfile.Dockerfile | None:
        services, parsed = self._services, None
        upload: str | None = None
        for policy in filter(None, (request.policy, request.default_policy)):
            await services.egress.admit(policy)
        services.sandboxes.choose_runtime(request.runtime)
        match request.source:
            case FromDockerfile(text, upload, args, target, platform):
                check_platform(platform, self._architecture)
                parsed = await asyncio.to_thread(dockerfile.parse, text, args, self._architecture, target)
            case FromArchive(upload):
                pass
            case FromImage(name) | FromSteps(name, False):
                ImageName.parse(name, self._settings.default_registry)
            case FromSandbox(sandbox_id):
                await services.sandboxes.get(caller, sandbox_id)
        if upload and not await services.build_steps.has_blob(caller.organization_id, upload):
            raise InvalidRequest(f"there is no upload {upload}; one is kept for a day")
        return parsed

    @property
    def _architecture(self) -> str:
        known = (status.environment for status in self._services.nodes.environments)
        return _ARCHITECTURES[next(filter(None, known)).guest.architecture]

    def _launch(
        self, caller: Caller, build_id: str, request: BuildRequest, parsed: dockerfile.Dockerfile | None
    ) -> None:
        log = BuildLog(self._services.builds, build_id)
        workspace = BuildWorkspace(self._services, caller, build_id, request, log)
        self._jobs.start(self._run(workspace, parsed), f"build {build_id}")

    async def _run(self, workspace: BuildWorkspace, parsed: dockerfile.Dockerfile | None) -> None:
        job = Job(workspace, self._settings, self._architecture, partial(self._wait_stock, workspace))
        outcome: str | SpaceError
        try:
            await self._turns.wait(workspace.owner, workspace.build_id, workspace.log)
            async with asyncio.timeout(workspace.request.timeout_s):
                outcome = await first_of(job.run(parsed), workspace.log.run())
        except SpaceError as error:
            outcome = error
        except TimeoutError:
            outcome = OperationFailed(f"the build timed out after {workspace.request.timeout_s:g} s")
        except Exception:
            logger.exception("build %s failed", workspace.build_id)
            outcome = SpaceError("the build failed; the api's log has the details")
        # If the database stays unavailable, the sweep fails the build.
        for _ in range(_FINISH_ATTEMPTS):
            with suppress(ServiceUnavailable):
                await self._finish(workspace, outcome)
                self._turns.recheck(workspace.owner)
                return
            await asyncio.sleep(_RETRY_AFTER_S)

    async def _finish(self, workspace: BuildWorkspace, outcome: str | SpaceError) -> None:
        """Records the template's digest, or the error. It is safe to repeat."""
        services, build_id, request = self._services, workspace.build_id, workspace.request
        deletions = await services.lifecycle.delete_helpers(build_id)
        await services.notifications.wait_all(deletions, _DELETED_WITHIN_S)
        await workspace.log.write()
        if isinstance(outcome, str):
            try:
                await services.builds.succeed(
                    workspace.caller, build_id, outcome, self._names(request), may_replace=request.may_replace
                )
                return
            except ServiceUnavailable:
                raise
            except SpaceError as error:
                outcome = error
        await services.builds.fail(build_id, outcome)

    def _names(self, request: BuildRequest) -> list[str] | ImageName:
        if names_image(request.template) and isinstance(request.source, FromImage):
            return ImageName.parse(request.source.name, self._settings.default_registry)
        name = request.template.partition(":")[0]
        return [request.template, *(f"{name}:{tag}" for tag in request.more_tags)]

    async def _wait_stock(self, workspace: BuildWorkspace, template: str) -> None:
        if awaited := await self.stock_build(workspace.caller, template):
            workspace.log.note(f"  waiting for {awaited.build_id}, the first build of {template}")
            await self._services.builds.wait_succeeded(workspace.caller, awaited.build_id)


def _import_of(image: ImageRequest) -> BuildRequest:
    # Its CMD is often a shell or a server, and the sandbox is for the caller's own commands.
    return BuildRequest(
        image.reference, FromImage(image.text), logins=image.logins, start=[], timeout_s=_IMPORT_WITHIN_S
    )
