"""What a worker keeps in the object store: snapshots, and the templates and environments that they need."""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

from space.images.artifacts import Artifacts
from space.images.catalog import Environments
from space.images.templates import MANIFEST, LayerGone, TemplateStore, read_template, tar_names
from space.linux import files, hardware, libc
from space.linux.processes import boot_id
from space.model.buckets import Bucket
from space.model.digests import digest_of, digest_of_bytes, hex_of
from space.model.environment import Environment, MissingArtifacts
from space.model.errors import (
    CapacityUnavailable,
    FailedPrecondition,
    Forbidden,
    HostError,
    InvalidRequest,
    NotFound,
)
from space.model.limits import MIB
from space.model.object_keys import ObjectKeys
from space.model.template import Manifest
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, StoredSnapshot
from space.settings import Settings
from space.storage import garbage
from space.storage.download import StoredDirectory, download_latest, read_manifest
from space.storage.manifests import ENVIRONMENTS, ManifestEntry
from space.storage.objects import Damaged, Missing, StoreError, Unreachable
from space.storage.repository import Repository, published_keys, template_key
from space.storage.upload import Contents, DescribedFile, describe
from space.worker.storage import object_keys, pins, template_copies
from space.worker.storage.local_store import LocalStore

T = TypeVar("T")

_COLLECT_DELAY_S = 5
_COLLECT_INTERVAL_S = 3600
_VERIFY_INTERVAL_S = 3600
_MAX_DESCRIBED_CHUNKS = 100_000
_ENVIRONMENT = "environment.json"
# A later format of volumes takes another number.
_VOLUME = "files-1.tar"

logger = logging.getLogger(__name__)


class EnvironmentRegistry(Protocol):
    """The part of `space.worker.node.environments.Runtimes` that fetching an environment needs."""

    def get(self, digest: str) -> object: ...

    def admit(self, environment: Environment) -> None: ...


class ObjectStorage:
    """Snapshots and volumes are stored under the keys of the call in progress: see `object_keys`."""

    def __init__(
        self,
        settings: Settings,
        store: LocalStore,
        templates: TemplateStore,
        runtimes: EnvironmentRegistry,
        own_templates: Collection[str],
    ) -> None:
        self.pool_keys: dict[str, ObjectKeys] = {}
        """The keys for each pool's template, since pools fill outside any call."""
        self._own_templates = own_templates
        self._settings = settings
        self._store = store
        self._templates = templates
        self._runtimes = runtimes
        self._artifacts = Artifacts(settings.installation.artifacts_dir)
        self._environments = Environments(settings.installation.environments_dir)
        self._transfers = asyncio.Semaphore(2 + hardware.cores() // 4)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._has_garbage = asyncio.Event()
        self._has_cleared = False
        self._described: dict[str, ManifestEntry] = {}
        self._checked_at: dict[str, dict[str, float]] = {}
        """By a template's digest or an environment's key, and then by the key of each copy."""
        # Not from the data directory, which may have been copied to another host. The nodes of a
        # cluster in containers share a kernel and have the same directory, but not the same /run.
        run = settings.installation.runtime_dir.stat()
        node = f"{run.st_dev:x}{run.st_ino:x}" * bool(settings.controller)
        self._name = garbage.RunId(f"{boot_id().replace('-', '')}{settings.installation.id}{node}")

    async def store_snapshot(self, snapshot_id: str, snapshot: Path, spec: MachineSpec) -> StoredSnapshot:
        keys = object_keys.required()
        pins.take(self._templates.directory(spec.template), self._environments.path(spec.environment))
        # A copy of a stored snapshot needs neither to be on this host.
        if self._templates.has(spec.template):
            await self._ensure_template(spec.template, keys)
        if self._environments.path(spec.environment).exists():
            contents = partial(self._contents, spec.environment)
            await self._ensure_stored(_environment_key(spec.environment), None, contents)
        paths = {path.name: path for path in snapshot.glob("[!.]*")}
        uploaded = await self._transfer(lambda: self._repository.store_snapshot(snapshot_id, paths, keys))
        return StoredSnapshot(uploaded.digest, uploaded.data_bytes)

    async def find_snapshot(self, snapshot_id: str, digest: str) -> StoredDirectory:
        keys = object_keys.required()
        return await asyncio.to_thread(lambda: self._repository.find_snapshot(snapshot_id, digest, keys))

    async def fetch_snapshot(self, snapshot_id: str, found: StoredDirectory, target: Path) -> None:
        find = partial(
            self._repository.find_snapshot, snapshot_id, digest_of_bytes(found.plain), object_keys.required()
        )
        await self._download(found, find, target)

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self._delete(lambda: self._repository.delete_snapshot(snapshot_id))

    async def store_volume(self, volume_id: str, tar: Path, as_of_ns: int | None = None) -> int:
        """Returns the number of the save."""
        keys = object_keys.required()
        return await self._replace(
            lambda: self._repository.store_volume(volume_id, {_VOLUME: tar}, keys, as_of_ns)
        )

    async def find_volume_save(self, volume_id: str, last_save: int) -> int:
        return await asyncio.to_thread(lambda: self._repository.find_volume_save(volume_id, last_save))

    async def fetch_volume(
        self, volume_id: str, last_save: int, scratch: Path, *, is_copied: bool = False
    ) -> Path:
        """With `is_copied`, it first requires room for the unpacked files too."""
        find = partial(self._repository.find_volume, volume_id, object_keys.required(), last_save)
        found = await asyncio.to_thread(find)
        await self._require_room(volume_id, found.data_bytes * (2 if is_copied else 1))
        await self._download(found, find, scratch)
        if not (scratch / _VOLUME).is_file():
            raise Damaged(f"{volume_id} was stored by a later release; upgrade Space")
        return scratch / _VOLUME

    async def delete_volume(self, volume_id: str) -> None:
        await self._delete(lambda: self._repository.delete_volume(volume_id))

    async def reencrypt_snapshot(self, call: calls.ReencryptSnapshot) -> None:
        await self._replace(
            lambda: self._repository.reencrypt_snapshot(call.snapshot_id, call.digest, call.keys)
        )

    async def reencrypt_volume(self, call: calls.ReencryptVolume) -> None:
        reencrypt = partial(
            self._repository.reencrypt_volume, call.volume_id, call.keys, call.may_be_plaintext
        )
        with nullcontext() if call.is_saved else suppress(Missing):
            await self._replace(reencrypt)

    async def reencrypt_template(self, call: calls.ReencryptTemplate) -> None:
        claims = await self._replace(
            lambda: self._repository.reencrypt_template(call.digest, call.users, self._claimant())
        )
        if claims:
            raise FailedPrecondition(
                f"its plaintext stays in the object store for {', '.join(f'v1/{each}' for each in claims)}. "
                "Each is another installation's claim, or this one's under an earlier authority.pem; "
                "delete those that no other installation made",
                reason="template_claimed",
            )

    async def delete_template(self, digest: str) -> None:
        """Deletes a template, unless another installation that shares the store has it too."""
        self._checked_at.pop(digest, None)
        await self._delete(lambda: self._repository.delete_template(digest, self._claimant()))

    async def store_template(self, call: calls.StoreTemplate) -> None:
        digest, keys = call.digest, call.keys
        await self.fetch_template(digest, keys)
        self._checked_at.pop(digest, None)
        await self._ensure_template(digest, published_keys(digest) if call.is_published else keys)

    async def import_template(self, call: calls.ImportTemplate) -> Manifest:
        digest = call.digest
        try:
            source = Bucket.parse(call.bucket)
        except ValueError as error:
            raise InvalidRequest(f"bucket: {error}", field="bucket") from None
        if not any(Bucket.parse(url).holds(source) for url in self._settings.trusted_template_buckets):
            raise Forbidden(f"the setting trusted_template_buckets does not list {source}", field="bucket")
        find = partial(Repository(self._settings, self._name, str(source)).find_template, digest, None)
        pins.take(self._templates.directory(digest))
        try:
            tars = await self._fetch_tar_names(digest, find)
        except Missing:
            raise NotFound(
                f"{source} has no template {digest}; run `space template store` there first", field="digest"
            ) from None
        # Even those that are here, or a digest alone would open another organization's layer or template.
        await self._fetch_tars(digest, find, list(tars), call.keys)
        if (manifest := self._templates.manifest(digest)).architecture != hardware.architecture():
            raise FailedPrecondition("the template is for another architecture", field="digest")
        await self.store_template(calls.StoreTemplate(digest, call.keys))
        return manifest

    async def fetch_template(self, digest: str, keys: ObjectKeys | None = None) -> None:
        """Also pins the template, for the call in progress."""
        pins.take(directory := self._templates.directory(digest))
        try:
            os.utime(directory)
        except FileNotFoundError:
            await self._fetch_template(digest, keys or object_keys.current() or self.pool_keys.get(digest))

    async def has_whole_template(self, digest: str, owner: UUID) -> bool:
        if not (
            is_whole := await asyncio.to_thread(lambda: self._repository.has_whole_template(digest, owner))
        ):
            self._checked_at.pop(digest, None)  # So that the next save repairs it.
        return is_whole

    async def fetch_dependencies(self, spec: MachineSpec) -> None:
        """Fetches the template and the environment, which must pass the same checks as the host's own."""
        await self.fetch_template(spec.template)
        async with self._lock(key := _environment_key(spec.environment)):
            with suppress(MissingArtifacts):
                self._runtimes.get(spec.environment)
                return
            find = partial(read_manifest, self._repository.plaintext, key, None)
            await self._fetch(find, partial(self._add_environment, spec.environment))

    async def run(self) -> None:
        """Collects garbage soon after a delete, and every hour."""
        pause_s = float(_COLLECT_DELAY_S)
        with suppress(StoreError):
            await self._clear_earlier_runs()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_COLLECT_INTERVAL_S):
                    await self._has_garbage.wait()
            await asyncio.sleep(pause_s)
            self._has_garbage.clear()
            started = time.monotonic()
            try:
                await self.collect_garbage()
            except StoreError as error:
                logger.warning("cannot collect the object store's garbage: %s", error)
                if isinstance(error, Unreachable):
                    self._has_garbage.set()
            # It reads every manifest, so the larger the store, the less often.
            pause_s = max(_COLLECT_DELAY_S, 50 * (time.monotonic() - started))

    async def collect_garbage(self) -> int:
        """Returns how many chunks it removed."""
        async with self._lock("sweep"):  # They would share one name in the store.
            await self._clear_earlier_runs()
            return await asyncio.to_thread(lambda: self._repository.collect())

    async def _clear_earlier_runs(self) -> None:
        """Runs once, but not only at the start, since the store may be unreachable then."""
        if not self._has_cleared:
            await asyncio.to_thread(lambda: self._repository.clear_earlier_runs())
            self._has_cleared = True

    @cached_property
    def _repository(self) -> Repository:
        """Opened on first use: an unreachable store must not keep sandboxes from running."""
        return Repository(self._settings, self._name)

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _require_room(self, key: str, size_bytes: int) -> None:
        await self._store.make_room(size_bytes // MIB)
        if self._store.free_mib() < self._settings.disk_reserve_mib + size_bytes // MIB:
            raise CapacityUnavailable(f"the host's disk has no room for {key}", resource="disk")

    async def _delete(self, delete: Callable[[], None]) -> None:
        await asyncio.to_thread(delete)
        self._has_garbage.set()

    async def _replace(self, write: Callable[[], T]) -> T:
        written = await self._transfer(write)
        self._has_garbage.set()
        return written

    def _claimant(self) -> str:
        # By the authority, which is what an installation keeps when it is restored on another host.
        return hex_of(digest_of(self._settings.installation.certificate()))[:16]

    async def _ensure_template(self, digest: str, keys: ObjectKeys | None) -> None:
        if digest in self._own_templates:
            keys = None  # It holds no organization's data, and all of them use it.
        elif not keys:
            raise HostError(f"template {digest} is not this host's own, and came without keys")

        def claim_and_list() -> Contents:
            self._repository.claim_template(digest, keys, self._claimant())
            return self._template_contents(digest)

        await self._ensure_stored(template_key(digest, keys), keys, claim_and_list, digest)
        if keys:
            template_copies.mark_stored(self._templates.directory(digest), keys.owner)

    async def _ensure_stored(
        self, key: str, keys: ObjectKeys | None, contents: Callable[[], Contents], digest: str = ""
    ) -> None:
        """Uploads what is missing. Now and then it verifies what is there, which repairs lost chunks."""
        async with self._lock(key):
            checked_at = self._checked_at.setdefault(digest or key, {})
            is_due = time.monotonic() > checked_at.get(key, -math.inf) + _VERIFY_INTERVAL_S
            if is_due or not await asyncio.to_thread(lambda: self._repository.has(key, keys)):
                paths = await asyncio.to_thread(contents)
                await self._transfer(lambda: self._repository.upload(key, paths, keys))
                checked_at[key] = time.monotonic()

    def _template_contents(self, digest: str) -> Contents:
        """A layer has the same chunks in every template, so it is stored once, and hashed once too."""
        directory = self._templates.directory(digest)
        contents: dict[str, Path | DescribedFile] = {MANIFEST: directory / MANIFEST}
        for name, layer in tar_names(self._templates.manifest(digest)).items():
            if not (entry := self._described.get(layer)):
                entry = describe(self._templates.checked_tar(digest, layer))
                if sum(len(each.chunks) for each in list(self._described.values())) > _MAX_DESCRIBED_CHUNKS:
                    self._described.clear()
                self._described[layer] = entry
            contents[name] = DescribedFile(directory / name, entry)
        return contents

    async def _fetch_template(self, digest: str, keys: ObjectKeys | None) -> None:
        find = partial(self._repository.find_template, digest, keys)
        async with self._lock(digest):
            while not self._templates.has(digest):
                tars = await self._fetch_tar_names(digest, find)
                async with self._lacking(set(tars.values())) as lacking:
                    with suppress(LayerGone):
                        names = [name for name, layer in tars.items() if layer in lacking]
                        await self._fetch_tars(digest, find, names, keys)
                        if keys:
                            template_copies.mark_stored(self._templates.directory(digest), keys.owner)

    async def _fetch_tar_names(self, digest: str, find: Callable[[], StoredDirectory]) -> dict[str, str]:
        return tar_names(await self._fetch(lambda: find().only([MANIFEST]), partial(read_template, digest)))

    async def _fetch_tars(
        self, digest: str, find: Callable[[], StoredDirectory], names: list[str], keys: ObjectKeys | None
    ) -> None:
        """Checks these tars, and adds the template. Its other layers must be here."""

        def add(downloaded: Path) -> None:
            is_new = not self._templates.has(digest)
            self._templates.add_from(digest, downloaded)
            if keys:
                template_copies.add_owner(self._templates.directory(digest), keys.owner, is_new=is_new)

        await self._fetch(lambda: find().only([MANIFEST, *names]), add)

    @asynccontextmanager
    async def _lacking(self, layers: set[str]) -> AsyncIterator[set[str]]:
        """Yields those that no template here has. Other fetches that lack them wait for the block's end."""
        lacking = set()
        async with AsyncExitStack() as held:
            for layer in sorted(layers):
                async with AsyncExitStack() as lock:
                    await lock.enter_async_context(self._lock(f"layer {layer}"))
                    if not await asyncio.to_thread(self._templates.find_layer, layer):
                        lacking.add(layer)
                        held.push_async_exit(lock.pop_all())
            yield lacking

    async def _fetch(self, find: Callable[[], StoredDirectory], add: Callable[[Path], T]) -> T:
        found = await asyncio.to_thread(find)
        # Twice, and with the holes, since it is copied to its place.
        await self._require_room(found.key, 2 * sum(entry.size for entry in found.manifest.entries.values()))
        async with self._store.scratch() as scratch:
            await self._download(found, find, scratch)
            try:
                return await asyncio.to_thread(add, scratch)
            except (HostError, FileNotFoundError, IsADirectoryError):
                raise Damaged(f"{found.key} in the object store does not hold what its name says") from None

    async def _download(
        self, found: StoredDirectory, find: Callable[[], StoredDirectory], target: Path
    ) -> None:
        await self._transfer(lambda: download_latest(found, find, target))

    async def _transfer(self, transfer: Callable[[], T]) -> T:
        def transfer_and_trim() -> T:
            try:
                return transfer()
            finally:
                libc.trim_heap()

        async with self._transfers:
            return await asyncio.to_thread(transfer_and_trim)

    def _contents(self, digest: str) -> dict[str, Path]:
        artifacts = self._environments.get(digest).artifacts
        return {_ENVIRONMENT: self._environments.path(digest)} | {
            hex_of(artifact): self._artifacts.path(artifact) for artifact in artifacts
        }

    def _add_environment(self, digest: str, found: Path) -> None:
        environment = Environment.decode((found / _ENVIRONMENT).read_bytes())
        paths = {artifact: found / hex_of(artifact) for artifact in environment.artifacts}
        if environment.digest != digest:
            raise HostError("it is another environment")
        with files.locked(self._settings.installation.artifacts_lock):
            if any(self._artifacts.add(path) != artifact for artifact, path in paths.items()):
                raise HostError("an artifact has been altered")
            self._environments.add(environment)
        self._runtimes.admit(environment)


def _environment_key(digest: str) -> str:
    return f"{ENVIRONMENTS}/{hex_of(digest)}"
