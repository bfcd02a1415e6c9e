"""Finds the lower layers of an image in the organization's earlier pulls.

The build cache maps each prefix of an image's layers to a template that begins with them. A layer's digest
gets into a key only after its bytes were downloaded and checked, and no organization sees another's keys.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from uuid import UUID
from weakref import WeakValueDictionary

from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.records.builds import CachedStep
from space.model.digests import digest_of

_pulls: WeakValueDictionary[tuple[UUID, str], asyncio.Lock] = WeakValueDictionary()


@dataclass(frozen=True)
class Prefix:
    """The image's lowest `depth` layers are those of this template."""

    template: str | None
    depth: int


NO_PREFIX = Prefix(None, 0)


@asynccontextmanager
async def longest_prefix(workspace: BuildWorkspace, layers: list[str]) -> AsyncIterator[Prefix]:
    """Pulls in this process that lack the same next layer wait for the block, and then find that too."""
    prefix = await _find(workspace, layers)
    while True:
        async with _pulls.setdefault((workspace.owner, _key(layers[: prefix.depth + 1])), asyncio.Lock()):
            earlier, prefix = prefix, await _find(workspace, layers)
            if prefix.depth == earlier.depth:
                yield prefix
                return


async def remember(workspace: BuildWorkspace, layers: list[str], root: StageRoot) -> None:
    """Known prefixes move to this template too, so that they do not keep an older image's upper layers."""
    depth = len(root.manifest.stack)
    if depth != len(layers):  # Its highest layer is several of the image's, merged.
        depth -= 1
    for end in range(depth, 0, -1):  # The longest first, so that no pull settles for a shorter one.
        await workspace.cache(_key(layers[:end]), CachedStep(digest=root.digest))


async def _find(workspace: BuildWorkspace, layers: list[str]) -> Prefix:
    for depth in range(len(layers), 0, -1):
        # Even in a build that ignores the cache, since a digest fixes a layer's content.
        if cached := await workspace.services.builds.find_cached(workspace.owner, _key(layers[:depth])):
            return Prefix(cached.digest, depth)
    return NO_PREFIX


def _key(layers: list[str]) -> str:
    return digest_of(["lower layers", layers])
