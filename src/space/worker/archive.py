"""What a worker keeps in the object store: snapshots, and the templates and environments that they need."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from space.images.artifacts import Artifacts
from space.images.catalog import Environments
from space.images.templates import Templates
from space.linux import files, hardware, libc
from space.linux.processes import boot_id
from space.model.buckets import Bucket
from space.model.digests import digest_of, hex_of
from space.model.environment import Digest, Environment, MissingArtifacts
from space.model.errors import (
    CapacityUnavailable,
    FailedPrecondition,
    Forbidden,
    HostError,
    InvalidRequest,
    NotFound,
)
from space.model.limits import MIB
from space.model.template import Manifest as Template
from space.rpc.messages import MachineSpec, Stored
from space.settings import Settings
from space.storage import garbage
from space.storage.chunks import SoundChunks
from space.storage.download import download, read_manifest
from space.storage.manifests import ENVIRONMENTS, SNAPSHOTS, TEMPLATES, VOLUMES, Manifest
from space.storage.objects import Damaged, Objects, StoreError, Unreachable, open_objects
from space.storage.upload import Uploaded, upload
from space.worker.environments import Runtimes
from space.worker.store import Store

T = TypeVar("T")

_COLLECT_AFTER_S = 5
_COLLECT_EVERY_S = 3600
_CHECK_EVERY_S = 3600
_CLAIMS = "claims"
_ENVIRONMENT = "environment.json"
# A later format of volumes takes another number.
_VOLUME = "files-1.tar"

logger = logging.getLogger(__name__)


class Archive:
    def __init__(self, settings: Settings, store: Store, templates: Templates, runtimes: Runtimes) -> None:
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
        self._sound = SoundChunks()
        self._checked_at: dict[str, float] = {}
        # Not from the data directory, which may have been copied to another host. The nodes of a
        # cluster in containers share a kernel and have the same directory, but not the same /run.
        run = settings.installation.runtime_dir.stat()
        node = f"{run.st_dev:x}{run.st_ino:x}" * bool(settings.controller)
        self._name = garbage.Name(f"{boot_id().replace('-', '')}{settings.installation.id}{node}")

    async def store_snapshot(self, snapshot_id: str, snapshot: Path, spec: MachineSpec) -> Stored:
        # A copy of a stored snapshot needs neither to be on this host.
        if self._templates.has(spec.template):
            await self._keep_template(spec.template)
        if self._environments.path(spec.environment).exists():
            await self._keep_stored(
                _key(ENVIRONMENTS, spec.environment), partial(self._contents, spec.environment)
            )
        uploaded = await self._upload(
            _key(SNAPSHOTS, snapshot_id), {path.name: path for path in snapshot.glob("[!.]*")}
        )
        return Stored(uploaded.digest, uploaded.data_bytes)

    async def manifest_of(self, snapshot_id: str, digest: str) -> Manifest:
        return await asyncio.to_thread(read_manifest, self._objects, _key(SNAPSHOTS, snapshot_id), digest)

    async def fetch_snapshot(self, snapshot_id: str, manifest: Manifest, target: Path) -> None:
        await self._download(self._objects, _key(SNAPSHOTS, snapshot_id), manifest, target)

    async def delete_snapshot(self, snapshot_id: str) -> None:
        await self._delete(_key(SNAPSHOTS, snapshot_id))

    async def store_volume(self, volume_id: str, tar: Path) -> None:
        """It takes the place of the last, whole or not at all."""
        await self._upload(_key(VOLUMES, volume_id), {_VOLUME: tar})
        self._has_garbage.set()

    async def fetch_volume(self, volume_id: str, scratch: Path) -> Path:
        key = _key(VOLUMES, volume_id)
        while True:
            manifest = await asyncio.to_thread(read_manifest, self._objects, key)
            if _VOLUME not in manifest.entries:
                raise Damaged(f"{key} was stored by a later release; upgrade Space")
            self._require_room(key, manifest.data_bytes)
            try:
                await self._download(self._objects, key, manifest, scratch)
                return scratch / _VOLUME
            except Damaged:
                # Its writer may have replaced it meanwhile.
                if await asyncio.to_thread(read_manifest, self._objects, key) == manifest:
                    raise
                (scratch / _VOLUME).unlink()

    async def delete_volume(self, volume_id: str) -> None:
        await self._delete(_key(VOLUMES, volume_id))

    async def delete_template(self, digest: str) -> None:
        """Unless another installation that shares the store has the same one."""
        self._checked_at.pop(key := _key(TEMPLATES, digest), None)
        await self._delete(self._claim(digest))
        claims = await asyncio.to_thread(lambda: list(self._objects.listing(_CLAIMS)))
        if not any(claim.key.startswith(_key(_CLAIMS, digest)) for claim in claims):
            await self._delete(key)

    async def store_template(self, digest: Digest) -> None:
        await self.fetch_template(digest)
        self._checked_at.pop(_key(TEMPLATES, digest), None)
        await self._keep_template(digest)

    async def import_template(self, digest: Digest, bucket: str) -> Template:
        try:
            source = Bucket.parse(bucket)
        except ValueError as error:
            raise InvalidRequest(f"bucket: {error}", field="bucket") from None
        if not any(Bucket.parse(url).holds(source) for url in self._settings.trusted_template_buckets):
            raise Forbidden(f"the setting trusted_template_buckets does not list {source}", field="bucket")
        objects, key = open_objects(self._settings, str(source)), _key(TEMPLATES, digest)
        # Even if it is here already, or a digest alone would get a caller another organization's template.
        if not await asyncio.to_thread(objects.find, key):
            raise NotFound(f"{source} has no template {digest}", field="digest")
        await self._fetch_template(objects, digest)
        if (manifest := self._templates.manifest(digest)).architecture != hardware.architecture():
            raise FailedPrecondition("the template is for another architecture", field="digest")
        await self.store_template(digest)
        return manifest

    async def fetch_template(self, digest: str) -> None:
        if not self._templates.has(digest):
            await self._fetch_template(self._objects, digest)

    async def fetch_needs(self, spec: MachineSpec) -> None:
        """What a snapshot of this spec needs. The environment must pass the same checks as the host's own."""
        await self.fetch_template(spec.template)
        async with self._lock(key := _key(ENVIRONMENTS, spec.environment)):
            with suppress(MissingArtifacts):
                self._runtimes.get(spec.environment)
                return
            await self._fetch(
                self._objects, key, lambda found: self._add_environment(spec.environment, found)
            )

    async def collect_garbage(self) -> None:
        """Never returns."""
        pause_s = float(_COLLECT_AFTER_S)
        with suppress(StoreError):
            await self._clear_earlier_runs()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_COLLECT_EVERY_S):
                    await self._has_garbage.wait()
            await asyncio.sleep(pause_s)
            self._has_garbage.clear()
            began = time.monotonic()
            try:
                await self.sweep()
            except StoreError as error:
                logger.warning("cannot collect the object store's garbage: %s", error)
                if isinstance(error, Unreachable):
                    self._has_garbage.set()
            # It reads every manifest, so the larger the store, the less often.
            pause_s = max(_COLLECT_AFTER_S, 50 * (time.monotonic() - began))

    async def sweep(self) -> int:
        """How many chunks it removed."""
        async with self._lock("sweep"):  # They would share one name in the store.
            await self._clear_earlier_runs()
            return await asyncio.to_thread(lambda: garbage.collect(self._objects, self._name))

    async def _clear_earlier_runs(self) -> None:
        """Once, but the store may be away when the worker starts."""
        if not self._has_cleared:
            await asyncio.to_thread(lambda: garbage.clear_earlier_runs(self._objects, self._name))
            self._has_cleared = True

    @cached_property
    def _objects(self) -> Objects:
        """On first use: a store that is away must not keep sandboxes from running."""
        return open_objects(self._settings)

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def _require_room(self, key: str, size_bytes: int) -> None:
        if self._store.free_mib() < self._settings.disk_reserve_mib + size_bytes // MIB:
            raise CapacityUnavailable(f"the host's disk has no room for {key}", resource="disk")

    async def _delete(self, key: str) -> None:
        await asyncio.to_thread(lambda: self._objects.delete(key))
        self._has_garbage.set()

    def _claim(self, digest: str) -> str:
        # By the authority, which is what an installation keeps when it is restored on another host.
        return f"{_key(_CLAIMS, digest)}-{hex_of(digest_of(self._settings.installation.certificate()))[:16]}"

    async def _keep_template(self, digest: str) -> None:
        if (key := _key(TEMPLATES, digest)) not in self._checked_at:
            await asyncio.to_thread(lambda: self._objects.put(self._claim(digest), b""))
        await self._keep_stored(key, partial(self._templates.contents, digest))

    async def _keep_stored(self, key: str, contents: Callable[[], dict[str, Path]]) -> None:
        """Now and then it goes over what is there, which mends any chunk that has been lost."""
        async with self._lock(key):
            is_due = time.monotonic() > self._checked_at.get(key, -math.inf) + _CHECK_EVERY_S
            if is_due or not await asyncio.to_thread(self._objects.find, key):
                await self._upload(key, await asyncio.to_thread(contents))
                self._checked_at[key] = time.monotonic()

    async def _upload(self, key: str, contents: dict[str, Path]) -> Uploaded:
        return await self._transfer(lambda: upload(self._objects, key, contents, self._name, self._sound))

    async def _fetch_template(self, objects: Objects, digest: str) -> None:
        async with self._lock(key := _key(TEMPLATES, digest)):
            if not self._templates.has(digest):
                await self._fetch(objects, key, lambda found: self._templates.add_from(digest, found))

    async def _fetch(self, objects: Objects, key: str, add: Callable[[Path], None]) -> None:
        manifest = await asyncio.to_thread(read_manifest, objects, key)
        # Twice, and with the holes, since it is copied to its place.
        self._require_room(key, 2 * sum(entry.size for entry in manifest.entries.values()))
        async with self._store.scratch() as scratch:
            await self._download(objects, key, manifest, scratch)
            try:
                await asyncio.to_thread(add, scratch)
            except (HostError, FileNotFoundError, IsADirectoryError):
                raise Damaged(f"{key} in the object store does not hold what its name says") from None

    async def _download(self, objects: Objects, key: str, manifest: Manifest, target: Path) -> None:
        await self._transfer(lambda: download(objects, key, manifest, target))

    async def _transfer(self, move: Callable[[], T]) -> T:
        def move_and_trim() -> T:
            try:
                return move()
            finally:
                libc.trim_heap()

        async with self._transfers:
            return await asyncio.to_thread(move_and_trim)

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


def _key(shelf: str, name: str) -> str:
    return f"{shelf}/{hex_of(name)}"
