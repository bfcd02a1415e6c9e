"""The resources of one build: its sandboxes, its cache and the workers' build steps."""

import dataclasses
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from space.builds.log import BuildLog
from space.builds.requests import BuildRequest
from space.control.db import build_cache, templates
from space.control.plane import ControlPlane
from space.control.records.builds import CachedStep
from space.control.records.callers import Caller
from space.control.records.operations import OperationRecord
from space.control.services import creation, lifecycle
from space.control.services.build_steps import BuildStepRouter
from space.model.dockerfile import ImageConfig
from space.model.egress.policy import Policy
from space.model.errors import SpaceError
from space.model.idle import IdlePolicy
from space.model.lifecycle import OperationKind
from space.model.template import Manifest
from space.rpc.worker.messages import BuiltTemplate

# If its server dies, the build is failed and its sandboxes deleted long before this.
_OUTLIVES_BUILD_S = 600


@dataclass(frozen=True)
class StageRoot:
    """An intermediate template: its files and configuration."""

    digest: str
    manifest: Manifest
    config: ImageConfig

    @classmethod
    def of(cls, digest: str, manifest: Manifest) -> "StageRoot":
        names = (field.name for field in dataclasses.fields(ImageConfig))
        return cls(digest, manifest, ImageConfig(**{name: getattr(manifest, name) for name in names}))

    def with_files_of(self, other: "StageRoot") -> "StageRoot":
        files = {"rootfs": other.manifest.rootfs, "min_disk_mib": other.manifest.min_disk_mib}
        return StageRoot(other.digest, dataclasses.replace(self.manifest, **files), self.config)  # type: ignore[arg-type]


@dataclass(frozen=True)
class BuildWorkspace:
    plane: ControlPlane
    caller: Caller
    build_id: str
    request: BuildRequest
    log: BuildLog

    @property
    def build_steps(self) -> BuildStepRouter:
        return self.plane.build_steps

    async def keep(self, made: BuiltTemplate) -> StageRoot:
        async with self.plane.database.connection() as connection:
            await templates.upsert_unnamed(connection, made.digest, made.manifest)
        return StageRoot.of(made.digest, made.manifest)

    async def export(self, sandbox_id: str, directory: str = "/") -> StageRoot:
        return await self.keep(
            await self.build_steps.export(self.caller.organization_id, sandbox_id, directory)
        )

    async def root(self, digest: str) -> StageRoot:
        async with self.plane.database.connection() as connection:
            manifest = await templates.get_manifest(connection, digest)
        return await self.keep(BuiltTemplate(digest, manifest))

    async def find_cached(self, key: str) -> CachedStep | None:
        if not self.request.uses_cache:
            return None
        async with self.plane.database.connection() as connection:
            return await build_cache.find(connection, self.caller.organization_id, key)

    async def cache(self, key: str, result: CachedStep) -> None:
        async with self.plane.database.connection() as connection:
            await build_cache.upsert(connection, self.caller.organization_id, key, result)

    @asynccontextmanager
    async def sandbox(
        self, origin: CachedStep, resources: dict[str, int], policy: Policy
    ) -> AsyncIterator[str]:
        """Gives an ordinary sandbox of the caller's, whose traffic goes through the gateway and is logged."""
        request = creation.SandboxRequest(
            template=None if origin.snapshot_id else self.request.template,
            snapshot=origin.snapshot_id,
            digest=origin.digest,
            runtime=self.request.runtime,
            name=None,
            resources=resources,
            env={},
            metadata={},
            network_policy=policy,
            idle_policy=IdlePolicy(()),
            max_lifetime_s=self.request.timeout_s + _OUTLIVES_BUILD_S,
            queue_timeout_s=None,
            purpose="building a template",
            helper_for=self.build_id,
        )
        [operation] = await creation.create(self.plane, self.caller, request, None, None)
        await self._succeeded(operation)
        yield operation.sandbox_id
        # After a failure, the builder deletes all of the build's sandboxes.
        with suppress(SpaceError):
            await self._succeeded(
                await self._lifecycle_request(operation.sandbox_id).submit(OperationKind.DELETE)
            )

    async def checkpoint(self, sandbox_id: str, name: str) -> str | None:
        operation = await self._lifecycle_request(sandbox_id).submit(OperationKind.CHECKPOINT, name)
        return (await self._succeeded(operation)).snapshot_id

    async def set_policy(self, sandbox_id: str, policy: Policy) -> None:
        await self._succeeded(
            await self._lifecycle_request(sandbox_id).update(lifecycle.SandboxUpdate(None, policy, None))
        )

    def _lifecycle_request(self, sandbox_id: str) -> lifecycle.LifecycleRequest:
        return lifecycle.LifecycleRequest(self.plane, self.caller, sandbox_id, None)

    async def _succeeded(self, operation: OperationRecord) -> OperationRecord:
        while not operation.completed_at:
            operation = await self.plane.notifications.wait(operation, None)
        if operation.error:
            raise operation.error.to_exception()
        return operation
