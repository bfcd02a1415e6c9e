"""The resources of one build: its sandboxes, its cache and the workers' build steps."""

import dataclasses
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from space.builds.log import BuildLog
from space.builds.requests import BuildRequest
from space.control.controllers.build_recovery import BuildRecovery
from space.control.notifications import Notifications
from space.control.records.builds import CachedStep
from space.control.records.callers import Caller
from space.control.records.operations import OperationRecord
from space.control.services.build_steps import BuildStepRouter
from space.control.services.builds import BuildService
from space.control.services.egress import EgressService
from space.control.services.guests import GuestService
from space.control.services.lifecycle import LifecycleService, SandboxUpdate
from space.control.services.nodes import NodeService
from space.control.services.operations import OperationService
from space.control.services.sandboxes import SandboxRequest, SandboxService
from space.control.services.templates import TemplateService
from space.model.dockerfile import ImageConfig
from space.model.egress.policy import Policy
from space.model.errors import SpaceError
from space.model.idle import IdlePolicy
from space.model.shape import ResourceRequest
from space.model.template import Manifest
from space.rpc.worker.messages import BuiltTemplate

# If its server dies, the build is failed and its sandboxes deleted long before this.
_OUTLIVES_BUILD_S = 600
_EXPLAIN_EVERY_S = 1


class BuildServices(Protocol):
    """The part of the control plane that builds use."""

    builds: BuildService
    build_recovery: BuildRecovery
    build_steps: BuildStepRouter
    egress: EgressService
    guests: GuestService
    lifecycle: LifecycleService
    nodes: NodeService
    notifications: Notifications
    operations: OperationService
    sandboxes: SandboxService
    templates: TemplateService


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
        return StageRoot(other.digest, self.manifest.with_files_of(other.manifest), self.config)


@dataclass(frozen=True)
class BuildWorkspace:
    services: BuildServices
    caller: Caller
    build_id: str
    request: BuildRequest
    log: BuildLog

    @property
    def owner(self) -> UUID:
        return self.caller.organization_id

    @property
    def build_steps(self) -> BuildStepRouter:
        return self.services.build_steps

    async def keep(self, built: BuiltTemplate) -> StageRoot:
        """Records an intermediate template, so that it is not collected during the build."""
        await self.services.templates.store_unnamed(built.digest, built.manifest)
        return StageRoot.of(built.digest, built.manifest)

    async def export(self, sandbox_id: str, directory: str = "/", base: str | None = None) -> StageRoot:
        """With the digest of a `base`, the result is that template's layers and one more."""
        return await self.keep(await self.build_steps.export(self.owner, sandbox_id, directory, base))

    async def root(self, digest: str) -> StageRoot:
        return await self.keep(BuiltTemplate(digest, await self.services.templates.get_manifest(digest)))

    async def find_cached(self, key: str) -> CachedStep | None:
        return await self.services.builds.find_cached(self.owner, key) if self.request.uses_cache else None

    async def cache(self, key: str, result: CachedStep) -> None:
        await self.services.builds.cache(self.owner, key, result)

    @asynccontextmanager
    async def sandbox(
        self, origin: CachedStep, policy: Policy, resources: ResourceRequest | None = None
    ) -> AsyncIterator[str]:
        """Gives an ordinary sandbox of the caller's, whose traffic goes through the gateway and is logged."""
        request = SandboxRequest(
            template=None if origin.snapshot_id else self.request.template,
            snapshot=origin.snapshot_id,
            digest=origin.digest,
            runtime=self.request.runtime,
            resources=resources or ResourceRequest(),
            network_policy=policy,
            idle_policy=IdlePolicy(()),
            max_lifetime_s=self.request.timeout_s + _OUTLIVES_BUILD_S,
            purpose="building a template",
            helper_for=self.build_id,
        )
        [operation] = await self.services.sandboxes.create(self.caller, request)
        while not (
            operation := await self.services.notifications.wait(operation, _EXPLAIN_EVERY_S)
        ).completed_at:
            if message := await self.services.operations.explain_wait(operation):
                self.log.note(f"  {message}")
                break
        await self._wait_succeeded(operation)
        yield operation.sandbox_id
        # After a failure, the builder deletes all of the build's sandboxes.
        with suppress(SpaceError):
            await self._wait_succeeded(
                await self.services.lifecycle.delete(self.caller, operation.sandbox_id)
            )

    async def checkpoint(self, sandbox_id: str, name: str) -> str | None:
        operation = await self.services.lifecycle.checkpoint(self.caller, sandbox_id, name)
        return (await self._wait_succeeded(operation)).snapshot_id

    async def set_policy(self, sandbox_id: str, policy: Policy) -> None:
        change = SandboxUpdate(network_policy=policy)
        await self._wait_succeeded(await self.services.lifecycle.update(self.caller, sandbox_id, change))

    async def _wait_succeeded(self, operation: OperationRecord) -> OperationRecord:
        while not operation.completed_at:
            operation = await self.services.notifications.wait(operation, None)
        if operation.error:
            raise operation.error.to_exception()
        return operation
