"""`RUN --mount` in a build's sandbox.

A cache is copied into the sandbox at its first use there, and saved when the sandbox has done its steps.
It is stored as a stage's files are, so it is the organization's, and lasts as long as the build cache does.
"""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

from space.builds.sources import MOUNTED, Sources
from space.builds.workspace import BuildWorkspace
from space.control.records.builds import CachedStep
from space.guest.protocol import BUILD_DISK, BUILD_MEMORY, StepMount
from space.model.digests import digest_of, hex_of
from space.model.dockerfile import RunStep
from space.model.dockerfile.selectors import Selector
from space.model.dockerfile.steps import BindMount, CacheMount, SecretMount, TmpfsMount
from space.model.errors import InvalidRequest, NotFound, SpaceError
from space.model.limits import MAX_ARGUMENT_BYTES
from space.model.text import printable
from space.rpc.agent.files import FilesClient
from space.rpc.worker.messages import SelectedFiles, UnpackOptions
from space.tasks import as_stream


def given_secrets(step: RunStep, secrets: Mapping[str, bytes]) -> list[SecretMount]:
    """Returns the step's secret mounts that the build has a value for."""
    mounts = [mount for mount in step.mounts if isinstance(mount, SecretMount)]
    for mount in mounts:
        name = printable(mount.id, 100)
        if mount.is_required and mount.id not in secrets:
            raise InvalidRequest(f"the secret {name} is required: add --secret id={name},src=FILE")
        if mount.variable and not _can_be_variable(mount.variable, secrets.get(mount.id, b"")):
            raise InvalidRequest(f"the secret {name} is too long for a variable, or holds a NUL")
    return [mount for mount in mounts if mount.id in secrets]


def _can_be_variable(name: str, value: bytes) -> bool:
    return b"\0" not in value and len(f"{name}=".encode() + value) <= MAX_ARGUMENT_BYTES


class StepMounts:
    def __init__(
        self,
        workspace: BuildWorkspace,
        sources: Sources,
        sandbox_id: str,
        disk_mib: int,
        saved_caches: dict[str, str],
    ) -> None:
        """`saved_caches` has what this build has saved, by key, which holds even if it takes no cache."""
        self._workspace = workspace
        self._sources = sources
        self._sandbox_id = sandbox_id
        self._files = FilesClient(workspace.services.guests.agent(sandbox_id))
        self._saved_caches = saved_caches
        # Caches only grow, so with no bound they would one day fail every build that mounts them.
        self._cache_budget_mib = disk_mib // 2
        self._placed_caches: set[str] = set()
        self._written_caches: dict[str, CacheMount] = {}

    @asynccontextmanager
    async def around(self, step: RunStep, bound: list[SelectedFiles]) -> AsyncIterator[dict[str, str]]:
        """Gives the variables that secrets set. `bound` has the files of its bind mounts, in their order."""
        if not step.mounts:
            yield {}
            return
        await self._files.open_build_storage()
        secrets, selections = given_secrets(step, values := self._workspace.request.secrets), iter(bound)
        prepared = []
        for number, mount in enumerate(step.mounts):
            match mount:
                case BindMount():
                    source = await self._place(next(selections), f"{BUILD_DISK}/step/{number}")
                    prepared.append(StepMount(mount.target, source, mount.is_read_only))
                case CacheMount():
                    prepared.append(await self._cache(mount))
                case TmpfsMount():
                    prepared.append(StepMount(mount.target, None, mount.is_read_only, mount.size_bytes))
                case SecretMount(str(target)) if mount in secrets:
                    await self._files.write(
                        source := f"{BUILD_MEMORY}/step/{number}", as_stream(values[mount.id])
                    )
                    prepared.append(
                        StepMount(target, source, True, access=(mount.mode, mount.uid, mount.gid))
                    )
        await self._files.mount_for_step(prepared)
        yield {mount.variable: os.fsdecode(values[mount.id]) for mount in secrets if mount.variable}
        await self._files.unmount_after_step()

    async def save_caches(self) -> None:
        """Saves the caches that steps wrote to. A failure is logged, and does not fail the build."""
        for key, mount in self._written_caches.items():
            self._workspace.log.note(f"Saving the cache {mount.id}")
            try:
                saved = await self._workspace.export(self._sandbox_id, _directory_of(key))
            except SpaceError as error:
                self._workspace.log.note(f"Note: it could not be saved: {error.message}")
            else:
                self._saved_caches[key] = saved.digest
                await self._workspace.cache(key, CachedStep(digest=saved.digest))

    async def _cache(self, mount: CacheMount) -> StepMount:
        # As in BuildKit, caches that start differently are different, whatever their id.
        access, seed = (mount.mode, mount.uid, mount.gid), None
        if mount.origin is not None:
            seed = await self._sources.of_mount(mount)
        key = digest_of(["cache mount", mount.id, access, seed and seed.content])
        source = f"{_directory_of(key)}/{MOUNTED}"
        if not mount.is_read_only:
            self._written_caches[key] = mount
        if key in self._placed_caches:
            return StepMount(mount.target, source, mount.is_read_only)
        self._placed_caches.add(key)
        with suppress(NotFound):  # A step's snapshot has the cache as it was then.
            await self._files.remove(_directory_of(key), recursive=True)
        if content := await self._saved_cache(key, mount) or seed:
            await self._place(content, _directory_of(key))
            return StepMount(mount.target, source, mount.is_read_only)
        await self._files.make_directory(source)
        return StepMount(mount.target, source, mount.is_read_only, access=access)

    async def _saved_cache(self, key: str, mount: CacheMount) -> SelectedFiles | None:
        digest = self._saved_caches.get(key) or (
            (cached := await self._workspace.find_cached(key)) and cached.digest
        )
        if not digest:
            return None
        if (size_mib := (await self._workspace.root(digest)).manifest.min_disk_mib) > self._cache_budget_mib:
            self._workspace.log.note(
                f"Note: the cache {mount.id} starts anew; caches get half of the build's disk"
            )
            return None
        self._cache_budget_mib -= size_mib
        return await self._sources.of_root(digest, Selector(["."]))

    async def _place(self, selected: SelectedFiles, directory: str) -> str:
        options = UnpackOptions(directory, None, None, None)
        await self._workspace.build_steps.place(
            self._sandbox_id, self._workspace.owner, selected.blob, options
        )
        return f"{directory}/{MOUNTED}"


def _directory_of(cache_key: str) -> str:
    return f"{BUILD_DISK}/{hex_of(cache_key)}"
