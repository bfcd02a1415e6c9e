"""Finds the nodes that have a template or its layers, and has them fetch it ahead of a create."""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass

from space.control.db import templates
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.records.nodes import NodeRecord
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import CapacityUnavailable, InvalidRequest, SpaceError
from space.model.object_keys import ObjectKeys
from space.rpc.worker import calls
from space.tasks import Tasks

MAX_STARTS = 4
"""A node that is starting this many sandboxes for which it was preferred is not preferred for another."""
MAX_EXTRA_LOAD = 0.25
"""Nor is one whose memory is fuller than the emptiest node's by this part."""

_MAX_NODES_ASKED = 16
_MAX_PREFETCHED_CREATES = 16
_ANSWER_WITHIN_S = 1
_SURVEY_VALID_S = 5
# A create that finds room has its machine by then, or is fetching the template itself.
_PREFETCH_AFTER_S = 0.5

Shares = Mapping[str, float]
"""By node, the part of a template that it has, from 0 to 1. Of equals, the first is taken."""


def choose(shares: Shares, nodes: Sequence[NodeRecord], starts: Mapping[str, int]) -> str | None:
    """Returns the node to prefer, or None if the scheduler should go by free memory alone."""
    load = {node.name: node.committed_mib / max(node.capacity_mib, 1) for node in nodes}
    best = max(shares.values(), default=0)
    if best and best == min(shares.values()):
        return None
    eligible = [
        name
        for name, share in shares.items()
        if (share or not best) and name in load
        if starts.get(name, 0) < MAX_STARTS and load[name] <= min(load.values()) + MAX_EXTRA_LOAD
    ]
    return max(eligible, key=shares.__getitem__, default=None)


@dataclass
class TemplateLocality:
    _database: Database
    _fleet: Fleet

    def __post_init__(self) -> None:
        self._tasks = Tasks()
        self._surveys: dict[str, tuple[float, asyncio.Task[Shares]]] = {}
        self._starts: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._window = asyncio.Semaphore(_MAX_PREFETCHED_CREATES)

    @asynccontextmanager
    async def preferring(self, template: str) -> AsyncIterator[list[str]]:
        """Yields the preferred nodes for a sandbox that starts inside the block."""
        nodes = self._candidates()
        if len(nodes) < 2 or all(template in node.description.templates for node in nodes):
            yield []
            return
        name = choose(await self._shares(template), [node.record for node in nodes], self._starts)
        self._starts += (start := Counter([name] if name else []))
        try:
            yield list(start)
        finally:
            self._starts -= start

    async def prefetch(self, template: str, keys: ObjectKeys | None, rank: int = 0) -> None:
        """Has the node at this place in the order of preference fetch and unpack the template."""
        nodes = {node.name: node for node in self._candidates()}
        shares = await self._shares(template) if len(nodes) > 1 else dict.fromkeys(nodes, 0.0)
        ranked = sorted(filter(nodes.__contains__, shares), key=lambda name: -shares[name])
        if rank < len(ranked):
            # The node has no room, or is of an earlier release. The create then fetches for itself.
            with suppress(CapacityUnavailable, InvalidRequest):
                await nodes[ranked[rank]].worker.call(calls.PrefetchTemplate(template, keys))
            self._surveys.pop(template, None)

    @contextmanager
    def prefetching(self, sandbox: SandboxRecord, keys: ObjectKeys | None) -> Iterator[None]:
        """Prefetches for a create that waits inside the block. Each of a batch does so on another node."""
        template = sandbox.template_digest
        rank = self._waiting[template]

        async def prefetch_and_hold() -> None:
            await asyncio.sleep(_PREFETCH_AFTER_S)
            async with self._window:
                with suppress(SpaceError):  # The create meets the same error, and reports it.
                    await self.prefetch(template, keys, rank)
                await asyncio.Event().wait()

        nodes = self._candidates()[:_MAX_NODES_ASKED]
        if rank >= len(nodes) or all(template in node.description.templates for node in nodes):
            yield
            return
        self._waiting[template] += 1
        task = self._tasks.start(prefetch_and_hold(), f"prefetch for {sandbox.id}")
        try:
            yield
        finally:
            task.cancel()
            self._waiting -= Counter([template])

    def _candidates(self) -> list[ConnectedNode]:
        return [node for node in self._fleet.reachable_nodes() if node.record.is_schedulable]

    async def _shares(self, template: str) -> Shares:
        now = time.monotonic()
        self._surveys = {key: survey for key, survey in self._surveys.items() if survey[0] > now}
        if template not in self._surveys:
            asking = self._tasks.start(self._survey(template), f"survey of {template}")
            self._surveys[template] = now + _SURVEY_VALID_S, asking
        return await asyncio.shield(self._surveys[template][1])

    async def _survey(self, template: str) -> Shares:
        """Asks the first nodes in an order that all apis, and all templates on one base, agree on."""

        async def ask(node: ConnectedNode) -> dict[str, float]:
            with suppress(SpaceError, TimeoutError):
                async with asyncio.timeout(_ANSWER_WITHIN_S):
                    return {node.name: await node.worker.call(calls.GetCachedShare(template, layers))}
            return {}

        try:
            layers = (await self._database.run(templates.get_manifest, template)).stack
        except SpaceError:
            return {}
        ordered = sorted(self._candidates(), key=lambda node: zlib.crc32(f"{node.name} {layers[0]}".encode()))
        answers = await asyncio.gather(*map(ask, ordered[:_MAX_NODES_ASKED]))
        return {name: share for answer in answers for name, share in answer.items()}
