"""One build, from its source to a template that has been seen to start."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.builds.images import Images
from space.builds.requests import FromArchive, FromDockerfile, FromImage, FromSandbox, FromSteps
from space.builds.stages import Stages
from space.builds.steps import at_line
from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.db import templates
from space.control.records.builds import CachedStep
from space.control.services import guest_access
from space.model.dockerfile import Dockerfile
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import InvalidRequest, NotFound
from space.model.idle import Source
from space.model.limits import MAX_DISK_MIB
from space.model.shape import shape_for
from space.model.template import (
    PACKAGES_PROFILE,
    START_PROCESS_ID,
    STOCK_NAMES,
    STOCK_NAMESPACE,
    Manifest,
    StartCommand,
)
from space.settings import Settings


class Job:
    def __init__(
        self,
        workspace: BuildWorkspace,
        settings: Settings,
        architecture: str,
        wait_stock: Callable[[str], Awaitable[None]],
    ) -> None:
        self._workspace = workspace
        self._images = Images(workspace, settings, architecture)
        self._wait_stock = wait_stock

    async def run(self, dockerfile: Dockerfile | None) -> str:
        """Runs the build, and returns the template's digest."""
        workspace, root = self._workspace, await self._root(dockerfile)
        made = await workspace.keep(
            await workspace.build_steps.configure(
                workspace.caller.organization_id, root.digest, self._manifest(root)
            )
        )
        workspace.log.say(
            "Starting it once" + (", and waiting until it is ready" if _has_check(made.manifest) else "")
        )
        async with workspace.sandbox(CachedStep(digest=made.digest), {}, CLOSED) as sandbox_id:
            with suppress(NotFound):
                ended = (await workspace.plane.fleet.agent(sandbox_id).process(START_PROCESS_ID)).exit
                if ended and ended.exit_code:
                    workspace.log.say(f"Note: the start command exited with code {ended.exit_code}")
        return made.digest

    async def _root(self, dockerfile: Dockerfile | None) -> StageRoot:
        workspace = self._workspace
        match workspace.request.source:
            case FromDockerfile(context=context):
                assert dockerfile
                for name in dockerfile.unused_args:
                    workspace.log.say(f"Note: no ARG is named {name}")
                stages = Stages(workspace, dockerfile.stages, context, self._find, self._policy())
                return await stages.root(dockerfile.target.index)
            case FromSteps(name, is_template, plan, fresh_from):
                workspace.log.say(f"[line 0] FROM {name}")
                with at_line(0):
                    base = await (self._template(name) if is_template else self._images.pull(name))
                stages = Stages(workspace, [], None, self._find, self._policy())
                return await stages.follow(base, plan(base.config), fresh_from)
            case FromImage(name):
                workspace.log.say("Pulling the image")
                return await self._images.pull(name)
            case FromArchive(upload):
                workspace.log.say("Unpacking the archive")
                return await self._images.unpack(upload)
            case FromSandbox(sandbox_id):
                sandbox = await guest_access.running(
                    workspace.plane,
                    await workspace.plane.sandbox(workspace.caller, sandbox_id),
                    Source.ACCESS,
                )
                base = await workspace.root(sandbox.template_digest)
                workspace.log.say("Exporting the files")
                with workspace.plane.activity.streaming(sandbox.id):
                    made = await workspace.build_steps.export_clone(
                        workspace.caller.organization_id, sandbox.id
                    )
                    return base.with_files_of(await workspace.keep(made))

    async def _find(self, name: str) -> StageRoot:
        """A template of that name, or else an image. A stock template goes only by `space/NAME`."""
        workspace, owner = self._workspace, self._workspace.caller.organization_id
        if name.lower() == "scratch":
            return await workspace.keep(await workspace.build_steps.flatten(owner, []))
        if name.startswith(STOCK_NAMESPACE):
            return await self._template(name.removeprefix(STOCK_NAMESPACE))
        if (bare := name.removesuffix(":latest")) in STOCK_NAMES:
            workspace.log.say(f"  {name} is an image's name; Space's own template is {STOCK_NAMESPACE}{bare}")
        else:
            with suppress(InvalidRequest):
                return await self._template(name)
        return await self._images.pull(name)

    async def _template(self, name: str) -> StageRoot:
        workspace = self._workspace
        await self._wait_stock(name)
        async with workspace.plane.database.connection() as connection:
            digest, _ = await templates.resolve(connection, name, workspace.caller.organization_id)
        workspace.log.say(f"  the template {name} is {digest}")
        return await workspace.root(digest)

    def _policy(self) -> Policy:
        has_mirrors = PACKAGES_PROFILE in self._workspace.plane.policy_limits.profiles
        mirrors = Policy.model_validate({"egress": {"profiles": [PACKAGES_PROFILE] * has_mirrors}})
        return self._workspace.request.policy or mirrors

    def _manifest(self, root: StageRoot) -> Manifest:
        request, inherited = self._workspace.request, root.manifest
        disk_mib = min(inherited.min_disk_mib + request.least_free_mib, MAX_DISK_MIB)
        room = {"disk_mib": disk_mib} if disk_mib > shape_for(inherited, {}).disk_mib else {}
        return dataclasses.replace(
            inherited,
            **dataclasses.asdict(root.config),
            start=self._start(root),
            resources=inherited.resources | room | request.resources,
            network_policy=request.default_policy.model_dump()
            if request.default_policy
            else inherited.network_policy,
        )

    def _start(self, root: StageRoot) -> StartCommand | None:
        request, inherited, config = self._workspace.request, root.manifest, root.config
        start = inherited.start
        if request.start is not None or (config.entrypoint, config.cmd) != (
            inherited.entrypoint,
            inherited.cmd,
        ):
            command = [*config.entrypoint, *config.cmd] if request.start is None else request.start
            start = StartCommand(command) if command else None
        if request.ready_command or request.ready_port:
            if not start:
                raise InvalidRequest("a readiness check needs a start command, an ENTRYPOINT or a CMD")
            start = StartCommand(start.command, request.ready_command, request.ready_port or start.ready_port)
        return start and dataclasses.replace(
            start, ready_timeout_s=request.ready_timeout_s or start.ready_timeout_s
        )


def _has_check(manifest: Manifest) -> bool:
    return bool(manifest.start and (manifest.start.ready_command or manifest.start.ready_port))
