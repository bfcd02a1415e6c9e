"""Builds a Dockerfile's stages, from as far on as the cache allows.

A step's key covers all that came before it. After each RUN the sandbox is saved under that key; the end
of a stage is exported as a template, and kept under its last key.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from space.builds.site import Root, Site
from space.builds.steps import Steps, at_line
from space.control.builds import Cached
from space.model.digests import digest_of, hex_of
from space.model.dockerfile import Copy, Plan, Run, Stage, Step
from space.model.egress.policy import Policy
from space.model.errors import InvalidRequest, SpaceError
from space.rpc.messages import Selected

_LEAST = {"vcpu": 2, "memory_mib": 2048}


@dataclass(frozen=True)
class _Keyed:
    step: Step
    key: str
    selected: Selected | None


class Stages:
    def __init__(
        self,
        site: Site,
        stages: Sequence[Stage],
        context: str | None,
        find: Callable[[str], Awaitable[Root]],
        policy: Policy,
    ) -> None:
        """`find` gives the root that a FROM names."""
        self._site = site
        self._stages = stages
        self._context = context
        self._find = find
        self._policy = policy
        self._built: dict[int | str, Root] = {}
        asked = site.request.resources
        self._resources = asked | {name: max(least, asked.get(name, 0)) for name, least in _LEAST.items()}
        offer = site.plane.fleet.choose(site.request.runtime, site.plane.runtime_aliases)
        self._machine = [offer.environment, self._resources]

    async def root(self, origin: int | str) -> Root:
        """Of a stage, by its index, or of an image. A stage that nothing needs is never built."""
        if origin not in self._built:
            self._built[origin] = await (
                self._find(origin) if isinstance(origin, str) else self._build(self._stages[origin])
            )
        return self._built[origin]

    async def _build(self, stage: Stage) -> Root:
        log = self._site.log
        if isinstance(stage.base, int):
            await self.root(stage.base)
        log.say(f"[line {stage.line}] {stage.text}")
        with at_line(stage.line):
            base = await self.root(stage.base)
        return await self.follow(base, stage.plan(base.config))

    async def follow(self, base: Root, plan: Plan, fresh_from: int | None = None) -> Root:
        for note in plan.notes:
            self._site.log.say(f"Note: {note}")
        keyed, key = [], base.manifest.rootfs
        for step in plan.steps:
            with at_line(step.line):
                selected = await self._select(step) if isinstance(step, Copy) else None
            meaning = dataclasses.asdict(step) | {
                "line": None,
                "text": None,
                "context": None,
                "origin": getattr(step, "origin", None) is None,
            }
            keyed.append(
                _Keyed(step, key := digest_of([key, meaning, selected and selected.content]), selected)
            )
        return dataclasses.replace(
            base.with_files_of(await self._take(base, keyed, fresh_from)), config=plan.config
        )

    async def _take(self, base: Root, keyed: list[_Keyed], fresh_from: int | None) -> Root:
        site = self._site
        reusable = [each for each in keyed if fresh_from is None or each.step.line < fresh_from]
        done, origin = await self._furthest(reusable) or (0, Cached(digest=base.digest))
        for each in keyed[:done]:
            site.log.say(f"[line {each.step.line}] {each.step.text} (cached)")
        if origin.digest:
            root = await site.root(origin.digest)
            if done == len(keyed):
                return root
            if root.manifest.start:  # It must not run, or write, during the build.
                quiet = dataclasses.replace(root.manifest, start=None)
                origin = Cached(
                    digest=(await site.keep(await site.workbench.configure(root.digest, quiet))).digest
                )
        async with site.sandbox(origin, self._resources, self._policy) as sandbox_id:
            steps = Steps(site, sandbox_id)
            for each in keyed[done:]:
                site.log.say(f"[line {each.step.line}] {each.step.text}")
                with at_line(each.step.line):
                    await steps.take(each.step, each.selected)
                if isinstance(each.step, Run) and each is not keyed[-1]:
                    await self._save(sandbox_id, each.key)
            root = await site.export(sandbox_id)
        await site.remember(keyed[-1].key, Cached(digest=root.digest))
        return root

    async def _furthest(self, keyed: list[_Keyed]) -> tuple[int, Cached] | None:
        for done in range(len(keyed), 0, -1):
            key = keyed[done - 1].key
            if cached := await self._site.recall(key) or await self._site.recall(
                digest_of([key, self._machine])
            ):
                return done, cached
        return None

    async def _save(self, sandbox_id: str, key: str) -> None:
        try:
            snapshot_id = await self._site.checkpoint(sandbox_id, f"build-step-{hex_of(key)[:12]}")
        except SpaceError as error:
            self._site.log.say(f"Note: this step could not be cached: {error.message}")
        else:
            await self._site.remember(digest_of([key, self._machine]), Cached(snapshot_id=snapshot_id))

    async def _select(self, step: Copy) -> Selected:
        source = (
            step.context or self._context if step.origin is None else (await self.root(step.origin)).digest
        )
        if not source:
            raise InvalidRequest("this build has no context to copy from")
        owner = self._site.caller.organization_id
        return await self._site.workbench.select(
            owner, source, step.origin is not None, step.sources, step.unpack
        )
