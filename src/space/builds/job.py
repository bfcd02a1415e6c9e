"""Runs one build, from its source to a template that is ready to start."""

import dataclasses
from collections.abc import Awaitable, Callable
from contextlib import suppress

from space.builds.images import Images
from space.builds.requests import FromArchive, FromDockerfile, FromImage, FromSandbox, FromSteps
from space.builds.stages import Stages
from space.builds.steps import at_line
from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.records.builds import CachedStep
from space.model.dockerfile import Dockerfile
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import InvalidRequest, NotFound
from space.model.limits import MAX_DISK_MIB
from space.model.shape import shape_for
from space.model.template import (
    PACKAGES_PROFILE,
    START_PROCESS_ID,
    STOCK_NAMES,
    STOCK_NAMESPACE,
    Manifest,
    StartCommand,
    names_image,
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
        built = await workspace.keep(
            await workspace.build_steps.configure(workspace.owner, root.digest, self._manifest(root))
        )
        if names_image(workspace.request.template):
            # It has no start command to try, and a trial would double the time to its first sandbox.
            await workspace.build_steps.prefetch(workspace.owner, built.digest)
            return built.digest
        workspace.log.note(
            "Starting it once" + (", and waiting until it is ready" if _has_check(built.manifest) else "")
        )
        async with workspace.sandbox(CachedStep(digest=built.digest), CLOSED) as sandbox_id:
            with suppress(NotFound):
                ended = (await workspace.services.guests.agent(sandbox_id).process(START_PROCESS_ID)).exit
                if ended and ended.exit_code:
                    workspace.log.note(f"Note: the start command exited with code {ended.exit_code}")
        return built.digest

    async def _root(self, dockerfile: Dockerfile | None) -> StageRoot:
        workspace = self._workspace
        match workspace.request.source:
            case FromDockerfile(context=context):
                assert dockerfile
                for name in dockerfile.unused_args:
                    workspace.log.note(f"Note: no ARG is named {name}")
                stages = Stages(workspace, dockerfile.stages, context, self._find, self._policy())
                return await stages.root(dockerfile.target.index)
            case FromSteps(name, is_template, plan, fresh_from):
                workspace.log.note(f"[line 0] FROM {name}")
                with at_line(0):
                    base = await (self._template(name) if is_template else self._images.pull(name))
                stages = Stages(workspace, [], None, self._find, self._policy())
                return await stages.follow(base, plan(base.config), fresh_from)
            case FromImage(name):
                workspace.log.note("Pulling the image")
                return await self._images.pull(name)
            case FromArchive(upload):
                workspace.log.note("Unpacking the archive")
                return await self._images.unpack(upload)
            case FromSandbox(sandbox_id):
                sandbox = await workspace.services.guests.wait_running(
                    await workspace.services.sandboxes.get(workspace.caller, sandbox_id)
                )
                base = await workspace.root(sandbox.template_digest)
                workspace.log.note("Exporting the files")
                with workspace.services.guests.streaming(sandbox.id):
                    built = await workspace.build_steps.export_clone(workspace.owner, sandbox.id)
                    return base.with_files_of(await workspace.keep(built))

    async def _find(self, name: str) -> StageRoot:
        """Returns the template of that name, or else the image. A stock template is named `space/NAME`."""
        workspace, owner = self._workspace, self._workspace.owner
        if name.lower() == "scratch":
            return await workspace.keep(await workspace.build_steps.empty(owner))
        if name.startswith(STOCK_NAMESPACE):
            return await self._template(name.removeprefix(STOCK_NAMESPACE))
        if (bare := name.removesuffix(":latest")) in STOCK_NAMES:
            workspace.log.note(
                f"  {name} is an image's name; Space's own template is {STOCK_NAMESPACE}{bare}"
            )
        else:
            with suppress(InvalidRequest):
                return await self._template(name)
        return await self._images.pull(name)

    async def _template(self, name: str) -> StageRoot:
        workspace = self._workspace
        await self._wait_stock(name)
        digest, _ = await workspace.services.templates.resolve(name, workspace.owner)
        workspace.log.note(f"  the template {name} is {digest}")
        return await workspace.root(digest)

    def _policy(self) -> Policy:
        has_mirrors = PACKAGES_PROFILE in self._workspace.services.egress.limits.profiles
        mirrors = Policy.model_validate({"egress": {"profiles": [PACKAGES_PROFILE] * has_mirrors}})
        return self._workspace.request.policy or mirrors

    def _manifest(self, root: StageRoot) -> Manifest:
        request, inherited = self._workspace.request, root.manifest
        disk_mib = min(inherited.min_disk_mib + request.least_free_mib, MAX_DISK_MIB)
        disk = {"disk_mib": disk_mib} if disk_mib > shape_for(inherited).disk_mib else {}
        return dataclasses.replace(
            inherited,
            **dataclasses.asdict(root.config),
            start=self._start(root),
            resources=inherited.resources | disk | request.resources.encode(),
            network_policy=request.default_policy.model_dump()
            if request.default_policy
            else inherited.network_policy,
        )

    def _start(self, root: StageRoot) -> StartCommand | None:
        request, inherited, config = self._workspace.request, root.manifest, root.config
        start = inherited.start
        has_new_command = (config.entrypoint, config.cmd) != (inherited.entrypoint, inherited.cmd)
        if request.start is not None or has_new_command:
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
