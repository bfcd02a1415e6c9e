"""Builds a Dockerfile's stages, from as far on as the cache allows.

A step's key covers all that came before it. After each RUN the sandbox is saved under that key; the end
of a stage is exported as a template, and kept under its last key. So is a RUN that was given a secret: the
sandbox's memory may still hold that, so it is never saved, and the next step gets a new one.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from space.builds.mounts import StepMounts, given_secrets
from space.builds.sources import Sources
from space.builds.steps import Steps, at_line
from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.records.builds import CachedStep
from space.model.digests import digest_of, hex_of
from space.model.dockerfile import CopyStep, Plan, RunStep, Stage, Step
from space.model.dockerfile.steps import BindMount, CacheMount
from space.model.egress.policy import Policy
from space.model.errors import OperationFailed, SpaceError
from space.model.shape import DEFAULT_SHAPE, ResourceRequest
from space.rpc.worker.messages import SelectedFiles

_MIN_VCPU = 2
_MIN_MEMORY_MIB = 2048
# Fields that say how a step was written or where its files are, and not what it does.
_NOT_IN_KEY = ("line", "text", "context", "origin", "proxy_env")


@dataclass(frozen=True)
class _KeyedStep:
    step: Step
    key: str
    selected: list[SelectedFiles]
    has_secrets: bool


class Stages:
    def __init__(
        self,
        workspace: BuildWorkspace,
        stages: Sequence[Stage],
        context: str | None,
        find: Callable[[str], Awaitable[StageRoot]],
        policy: Policy,
    ) -> None:
        """`find` gives the root that a FROM names."""
        self._workspace = workspace
        self._stages = stages
        self._sources = Sources(workspace, context, self.root, policy)
        self._find = find
        self._policy = policy
        self._built: dict[int | str, StageRoot] = {}
        self._args: dict[int | str, dict[str, str]] = {}
        self._saved_caches: dict[str, str] = {}
        request = workspace.request.resources
        vcpu, memory_mib = max(request.vcpu or 0, _MIN_VCPU), max(request.memory_mib or 0, _MIN_MEMORY_MIB)
        self._resources = ResourceRequest(vcpu, memory_mib, request.disk_mib)
        runtime_info = workspace.services.sandboxes.choose_runtime(workspace.request.runtime)
        self._machine = [runtime_info.environment, self._resources.encode()]

    async def root(self, origin: int | str) -> StageRoot:
        """Returns the root of a stage, by its index, or of an image. An unused stage is never built."""
        if origin not in self._built:
            self._built[origin] = await (
                self._find(origin) if isinstance(origin, str) else self._build(self._stages[origin])
            )
        return self._built[origin]

    async def _build(self, stage: Stage) -> StageRoot:
        log = self._workspace.log
        if isinstance(stage.base, int):
            await self.root(stage.base)
        log.note(f"[line {stage.line}] {stage.text}")
        with at_line(stage.line):
            base = await self.root(stage.base)
        plan = await asyncio.to_thread(stage.plan, base.config, self._args.get(stage.base))
        self._args[stage.index] = plan.args
        return await self.follow(base, plan)

    async def follow(self, base: StageRoot, plan: Plan, fresh_from: int | None = None) -> StageRoot:
        for note in plan.notes:
            self._workspace.log.note(f"Note: {note}")
        keyed: list[_KeyedStep] = []
        files_key = "+".join(base.manifest.stack)
        for step in plan.steps:
            with at_line(step.line):
                keyed.append(await self._keyed(step, keyed[-1].key if keyed else files_key))
        return dataclasses.replace(
            base.with_files_of(await self._run_steps(base, keyed, fresh_from)), config=plan.config
        )

    async def _keyed(self, step: Step, last_key: str) -> _KeyedStep:
        selected, secrets = [], []
        if isinstance(step, CopyStep):
            selected = [await self._sources.of_copy(step)]
        elif isinstance(step, RunStep):
            secrets = [mount.id for mount in given_secrets(step, self._workspace.request.secrets)]
            selected = [
                await self._sources.of_mount(each) for each in step.mounts if isinstance(each, BindMount)
            ]
        fields_in_key = dataclasses.asdict(
            step,
            dict_factory=lambda fields: {name: value for name, value in fields if name not in _NOT_IN_KEY},
        )
        files = [(each.content, each.is_single_file, each.is_empty) for each in selected]
        return _KeyedStep(step, digest_of([last_key, fields_in_key, files, secrets]), selected, bool(secrets))

    async def _run_steps(self, base: StageRoot, keyed: list[_KeyedStep], fresh_from: int | None) -> StageRoot:
        reusable = [each for each in keyed if fresh_from is None or each.step.line < fresh_from]
        done, origin = await self._find_last_cached(reusable) or (0, CachedStep(digest=base.digest))
        for each in keyed[:done]:
            self._workspace.log.note(f"[line {each.step.line}] {each.step.text} (cached)")
        while done < len(keyed) or not origin.digest:
            end = next((at + 1 for at in range(done, len(keyed)) if keyed[at].has_secrets), len(keyed))
            root = await self._run_in_one_sandbox(base, origin, keyed[done:end])
            done, origin = end, CachedStep(digest=root.digest)
            await self._workspace.cache(keyed[end - 1].key, origin)
        return await self._workspace.root(origin.digest)

    async def _run_in_one_sandbox(
        self, base: StageRoot, origin: CachedStep, keyed: list[_KeyedStep]
    ) -> StageRoot:
        workspace = self._workspace
        if origin.digest and (root := await workspace.root(origin.digest)).manifest.start:
            # The start command must not run, or write files, during a build.
            without_start = dataclasses.replace(root.manifest, start=None)
            built = await workspace.build_steps.configure(workspace.owner, root.digest, without_start)
            origin = CachedStep(digest=(await workspace.keep(built)).digest)
        for each in keyed:
            await self._build_cache_seeds(each.step)
        async with workspace.sandbox(origin, self._policy, self._resources) as sandbox_id:
            disk_mib = self._resources.disk_mib or DEFAULT_SHAPE.disk_mib
            mounts = StepMounts(workspace, self._sources, sandbox_id, disk_mib, self._saved_caches)
            steps = Steps(workspace, sandbox_id, self._policy, mounts)
            for each in keyed:
                workspace.log.note(f"[line {each.step.line}] {each.step.text}")
                try:
                    with at_line(each.step.line):
                        await steps.run(each.step, each.selected)
                except OperationFailed:
                    await mounts.save_caches()  # The next try need not fetch it all again.
                    raise
                if isinstance(each.step, RunStep) and each is not keyed[-1]:
                    await self._save(sandbox_id, each.key)
            await mounts.save_caches()
            workspace.log.note("Exporting the files")
            # Not above `origin`: a file that one step adds and a later one removes must be in no layer.
            return await workspace.export(sandbox_id, base=base.digest)

    async def _build_cache_seeds(self, step: Step) -> None:
        """A build must not ask for a sandbox while it holds one: on a full host, it would wait for itself."""
        for mount in step.mounts if isinstance(step, RunStep) else ():
            if isinstance(mount, CacheMount) and mount.origin is not None:
                with at_line(step.line):
                    await self.root(mount.origin)

    async def _find_last_cached(self, keyed: list[_KeyedStep]) -> tuple[int, CachedStep] | None:
        for done in range(len(keyed), 0, -1):
            key = keyed[done - 1].key
            if cached := await self._workspace.find_cached(key) or await self._workspace.find_cached(
                digest_of([key, self._machine])
            ):
                return done, cached
        return None

    async def _save(self, sandbox_id: str, key: str) -> None:
        try:
            snapshot_id = await self._workspace.checkpoint(sandbox_id, f"build-step-{hex_of(key)[:12]}")
        except SpaceError as error:
            self._workspace.log.note(f"Note: this step could not be cached: {error.message}")
        else:
            await self._workspace.cache(digest_of([key, self._machine]), CachedStep(snapshot_id=snapshot_id))
