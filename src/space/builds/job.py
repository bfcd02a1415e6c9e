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
from space.control.db.builds import CachedStep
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
        site: BuildWorkspace,
        settings: Settings,
        architecture: str,
        wait_stock: Callable[[str], Awaitable[None]],
    ) -> None:
        self._site = site
        self._images = Images(site, settings, architecture)
        self._wait_stock = wait_stock

    async def run(self, dockerfile: Dockerfile | None) -> str:
        """The template's digest."""
        site, root = self._site, await self._root(dockerfile)
        made = await site.keep(
            await site.workbench.configure(site.caller.organization_id, root.digest, self._manifest(root))
        )
        site.log.say(
            "Starting it once" + (", and waiting until it is ready" if _has_check(made.manifest) else "")
        )
        async with site.sandbox(CachedStep(digest=made.digest), {}, CLOSED) as sandbox_id:
            with suppress(NotFound):
                ended = (await site.plane.fleet.agent(sandbox_id).process(START_PROCESS_ID)).exit
                if ended and ended.exit_code:
                    site.log.say(f"Note: the start command exited with code {ended.exit_code}")
        return made.digest

    async def _root(self, dockerfile: Dockerfile | None) -> StageRoot:
        site = self._site
        match site.request.source:
            case FromDockerfile(context=context):
                assert dockerfile
                for name in dockerfile.unused_args:
                    site.log.say(f"Note: no ARG is named {name}")
                stages = Stages(site, dockerfile.stages, context, self._find, self._policy())
                return await stages.root(dockerfile.target.index)
            case FromSteps(name, is_template, plan, fresh_from):
                site.log.say(f"[line 0] FROM {name}")
                with at_line(0):
                    base = await (self._template(name) if is_template else self._images.pull(name))
                stages = Stages(site, [], None, self._find, self._policy())
                return await stages.follow(base, plan(base.config), fresh_from)
            case FromImage(name):
                site.log.say("Pulling the image")
                return await self._images.pull(name)
            case FromArchive(upload):
                site.log.say("Unpacking the archive")
                return await self._images.unpack(upload)
            case FromSandbox(sandbox_id):
                sandbox = await guest_access.running(
                    site.plane, await site.plane.sandbox(site.caller, sandbox_id), Source.ACCESS
                )
                base = await site.root(sandbox.template_digest)
                site.log.say("Exporting the files")
                with site.plane.activity.streaming(sandbox.id):
                    made = await site.workbench.export_clone(site.caller.organization_id, sandbox.id)
                    return base.with_files_of(await site.keep(made))

    async def _find(self, name: str) -> StageRoot:
        """A template of that name, or else an image. A stock template goes only by `space/NAME`."""
        site, owner = self._site, self._site.caller.organization_id
        if name.lower() == "scratch":
            return await site.keep(await site.workbench.flatten(owner, []))
        if name.startswith(STOCK_NAMESPACE):
            return await self._template(name.removeprefix(STOCK_NAMESPACE))
        if (bare := name.removesuffix(":latest")) in STOCK_NAMES:
            site.log.say(f"  {name} is an image's name; Space's own template is {STOCK_NAMESPACE}{bare}")
        else:
            with suppress(InvalidRequest):
                return await self._template(name)
        return await self._images.pull(name)

    async def _template(self, name: str) -> StageRoot:
        site = self._site
        await self._wait_stock(name)
        async with site.plane.database.connection() as connection:
            digest, _ = await templates.resolve(connection, name, site.caller.organization_id)
        site.log.say(f"  the template {name} is {digest}")
        return await site.root(digest)

    def _policy(self) -> Policy:
        has_mirrors = PACKAGES_PROFILE in self._site.plane.bounds.profiles
        mirrors = Policy.model_validate({"egress": {"profiles": [PACKAGES_PROFILE] * has_mirrors}})
        return self._site.request.policy or mirrors

    def _manifest(self, root: StageRoot) -> Manifest:
        asked, inherited = self._site.request, root.manifest
        disk_mib = min(inherited.min_disk_mib + asked.least_free_mib, MAX_DISK_MIB)
        room = {"disk_mib": disk_mib} if disk_mib > shape_for(inherited, {}).disk_mib else {}
        return dataclasses.replace(
            inherited,
            **dataclasses.asdict(root.config),
            start=self._start(root),
            resources=inherited.resources | room | asked.resources,
            network_policy=asked.default_policy.model_dump()
            if asked.default_policy
            else inherited.network_policy,
        )

    def _start(self, root: StageRoot) -> StartCommand | None:
        asked, inherited, config = self._site.request, root.manifest, root.config
        start = inherited.start
        if asked.start is not None or (config.entrypoint, config.cmd) != (
            inherited.entrypoint,
            inherited.cmd,
        ):
            command = [*config.entrypoint, *config.cmd] if asked.start is None else asked.start
            start = StartCommand(command) if command else None
        if asked.ready_command or asked.ready_port:
            if not start:
                raise InvalidRequest("a readiness check needs a start command, an ENTRYPOINT or a CMD")
            start = StartCommand(start.command, asked.ready_command, asked.ready_port or start.ready_port)
        return start and dataclasses.replace(
            start, ready_timeout_s=asked.ready_timeout_s or start.ready_timeout_s
        )


def _has_check(manifest: Manifest) -> bool:
    return bool(manifest.start and (manifest.start.ready_command or manifest.start.ready_port))
