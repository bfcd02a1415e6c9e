"""Picks the files that a step takes from the context, a stage, an image, a here-document or a URL."""

import dataclasses
import io
import tarfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from space.builds.downloads import FETCHED, fetch
from space.builds.workspace import BuildWorkspace, StageRoot
from space.model.dockerfile import CopyStep, paths
from space.model.dockerfile.selectors import Selector
from space.model.dockerfile.steps import BindMount, CacheMount, Download, GitCheckout, InlineFile, Origin
from space.model.egress.policy import Policy
from space.model.errors import InvalidRequest
from space.model.template import NO_CONTEXT
from space.rpc.worker.messages import SelectedFiles

MOUNTED = "mounted"
"""The name under which a mount's source is selected."""


@dataclasses.dataclass(frozen=True)
class Sources:
    workspace: BuildWorkspace
    context: str | None
    root: Callable[[int | str], Awaitable[StageRoot]]
    """Returns the root of a stage or an image."""
    policy: Policy

    async def of_copy(self, step: CopyStep) -> SelectedFiles:
        selector = Selector(
            step.sources,
            unpack=step.unpack,
            excludes=step.excludes,
            keeps_parents=step.keeps_parents,
            mode=step.mode,
        )
        if not isinstance(step.origin, Download | GitCheckout):
            return await self._select(step.origin, selector, step.context)
        fetched = await fetch(self.workspace, step.origin, self.policy)
        patterns = [f"{FETCHED}/{source}" for source in step.sources]
        return await self.of_root(fetched.digest, dataclasses.replace(selector, patterns=patterns))

    async def of_mount(self, mount: BindMount | CacheMount) -> SelectedFiles:
        return await self._select(mount.origin, Selector([paths.literal(mount.source)], name=MOUNTED), None)

    async def of_root(self, digest: str, selector: Selector) -> SelectedFiles:
        return await self.workspace.build_steps.select(self.workspace.owner, digest, True, selector)

    async def _select(
        self, origin: Origin | InlineFile, selector: Selector, context: str | None
    ) -> SelectedFiles:
        if isinstance(origin, int | str):
            return await self.of_root((await self.root(origin)).digest, selector)
        build_steps, owner = self.workspace.build_steps, self.workspace.owner
        upload = await build_steps.put_blob(owner, _tar_of(origin)) if origin else context or self.context
        if not upload:
            raise InvalidRequest(NO_CONTEXT)
        return await build_steps.select(
            owner, upload, False, dataclasses.replace(selector, keeps_owners=False)
        )


async def _tar_of(file: InlineFile) -> AsyncIterator[bytes]:
    content, member, tar = file.text.encode(), tarfile.TarInfo(file.name), io.BytesIO()
    member.size, member.mode, member.mtime = len(content), file.mode, int(time.time())
    with tarfile.open(fileobj=tar, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    yield tar.getvalue()
