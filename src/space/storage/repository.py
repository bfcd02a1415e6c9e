"""The keys of snapshots, volumes and templates in the object store, and their re-encryption.

Re-encryption takes no lock. A snapshot or a template never changes, so two writers write the same. A volume
does, so each save is a new version, the highest counts, and a re-encrypted copy ranks just above its source.
"""

import hmac
import re
import time
from contextlib import suppress
from uuid import UUID

from space.model.digests import hex_of
from space.model.errors import Conflict
from space.model.object_keys import ObjectKeys
from space.settings import Settings
from space.storage import garbage
from space.storage.chunks import VerifiedChunks
from space.storage.download import StoredDirectory, read_manifest
from space.storage.encryption import chunks_named_by
from space.storage.manifests import CHUNKS, MAX_MANIFEST_BYTES, SNAPSHOTS, TEMPLATES, VOLUMES
from space.storage.objects import Damaged, Missing, Objects, open_objects
from space.storage.parallel import parallel_map
from space.storage.upload import Contents, Uploaded, copy, upload

_CLAIMS = "claims"
_VERSION = re.compile(r"(0|[1-9][0-9]*)-(0|[1-9][0-9]*)")


class Repository:
    def __init__(self, settings: Settings, writer: garbage.RunId, url: str | None = None) -> None:
        self.plaintext, self.encrypted = open_objects(settings, url)
        self._writer = writer
        self._verified = VerifiedChunks()

    def upload(self, key: str, contents: Contents, keys: ObjectKeys | None) -> Uploaded:
        return upload(self._part(keys), key, contents, keys, self._writer, self._verified)

    def has(self, key: str, keys: ObjectKeys | None) -> bool:
        return bool(self._part(keys).find(key))

    def store_snapshot(self, snapshot_id: str, contents: Contents, keys: ObjectKeys) -> Uploaded:
        return self.upload(f"{SNAPSHOTS}/{snapshot_id}", contents, keys)

    def find_snapshot(self, snapshot_id: str, digest: str, keys: ObjectKeys) -> StoredDirectory:
        """Finds a snapshot, encrypted or not. The digest authenticates plaintext too."""
        key = f"{SNAPSHOTS}/{snapshot_id}"
        return self._first([(key, keys), (key, None)], digest)

    def reencrypt_snapshot(self, snapshot_id: str, digest: str, keys: ObjectKeys) -> None:
        found = self.find_snapshot(snapshot_id, digest, keys)
        self._reencrypt(found, found.key, keys)
        self._delete_plaintext(found.key)

    def delete_snapshot(self, snapshot_id: str) -> None:
        for objects in (self.plaintext, self.encrypted):
            objects.delete(f"{SNAPSHOTS}/{snapshot_id}")

    def store_volume(
        self, volume_id: str, contents: Contents, keys: ObjectKeys, as_of_ns: int | None = None
    ) -> int:
        """Stores a save of a volume, and returns its number.

        It takes the place of the last, whole or not at all; with `as_of_ns`, of none that began later.
        """
        least = max((save + 1 for save, _ in self._versions(volume_id)), default=0)
        if as_of_ns and as_of_ns < least:
            raise Conflict("the volume has a later save")
        # The clock too, since a listing can miss a version that is just being re-encrypted.
        save = as_of_ns or max(time.time_ns(), least)
        self.upload(_version_key(volume_id, save, 0), contents, keys)
        self._delete_versions(volume_id, self._versions(volume_id)[:-1])
        return save

    def find_volume(self, volume_id: str, keys: ObjectKeys, last_save: int = 0) -> StoredDirectory:
        """Finds the newest save. Refuses plaintext, which is unauthenticated, and any before `last_save`."""
        found, (save, _) = self._newest(volume_id, keys)
        _require_last(volume_id, save, last_save)
        return found

    def find_volume_save(self, volume_id: str, last_save: int) -> int:
        """Returns the number of the newest save without reading its manifest, which can be large."""
        for _ in range(3):  # It may be replaced during a listing.
            for save, _ in self._versions(volume_id)[-1:]:
                _require_last(volume_id, save, last_save)
                return save
        raise Missing(f"the object store has no {VOLUMES}/{volume_id}")

    def reencrypt_volume(self, volume_id: str, keys: ObjectKeys, may_be_plaintext: bool) -> None:
        plaintext_key, source = f"{VOLUMES}/{volume_id}", None
        if may_be_plaintext and not self._versions(volume_id):
            with suppress(Missing):
                source = read_manifest(self.plaintext, plaintext_key, None), (0, 0)
        found, (save, copies) = source or self._newest(volume_id, keys)
        self._reencrypt(found, _version_key(volume_id, save, copies + 1), keys)
        self._delete_versions(volume_id, self._versions(volume_id)[:-1])
        self._delete_plaintext(plaintext_key)

    def delete_volume(self, volume_id: str) -> None:
        self.plaintext.delete(f"{VOLUMES}/{volume_id}")
        self._delete_versions(volume_id, self._versions(volume_id))

    def claim_template(self, digest: str, keys: ObjectKeys | None, claimant: str) -> None:
        """Marks a template as used, so that no other installation that shares the store removes it."""
        self._part(keys).put(f"{_CLAIMS}/{_name(digest) if keys else hex_of(digest)}-{claimant}", b"")

    def find_template(self, digest: str, keys: ObjectKeys | None) -> StoredDirectory:
        """Finds the organization's copy, or a public one. The caller checks it against the digest."""
        tried = [*([keys] if keys else []), None, published_keys(digest)]
        try:
            return self._first([(template_key(digest, each), each) for each in tried])
        except Missing:
            raise Missing(f"the object store has no template {digest}") from None

    def has_whole_template(self, digest: str, owner: UUID) -> bool:
        """Whether the organization's copy has its manifest and every chunk. It needs no keys."""
        key = _owners_key(digest, owner)
        try:
            raw = self.encrypted.get(key, MAX_MANIFEST_BYTES)
            chunks = [f"{CHUNKS}/{name}" for name in chunks_named_by(key, raw)] if raw else []
        except Damaged:
            return False
        return bool(chunks) and all(parallel_map(self.encrypted.find, chunks))

    def reencrypt_template(self, digest: str, users: list[ObjectKeys], claimant: str) -> list[str]:
        """Each organization gets its own copy. Returns the claims that keep its plaintext in the store."""
        for keys in users:
            try:
                found = self.find_template(digest, keys)
            except Missing:  # One host stores it only with a snapshot.
                continue
            self.claim_template(digest, keys, claimant)
            self._reencrypt(found, template_key(digest, keys), keys)
        if not (claims := self._release(self.plaintext, hex_of(digest), claimant)):
            self._delete_plaintext(template_key(digest, None))
        return claims if self.has(template_key(digest, None), None) else []

    def delete_template(self, digest: str, claimant: str) -> None:
        if not self._release(self.plaintext, hex_of(digest), claimant):
            self.plaintext.delete(template_key(digest, None))
        if not self._release(self.encrypted, _name(digest), claimant):
            for listed in list(self.encrypted.listing(f"{TEMPLATES}/{_name(digest)}")):
                self.encrypted.delete(listed.key)

    def clear_earlier_runs(self) -> None:
        for objects in (self.encrypted, self.plaintext):
            garbage.clear_earlier_runs(objects, self._writer)

    def collect(self) -> int:
        """Removes unreferenced chunks, and returns how many."""
        try:
            removed = garbage.collect(self.encrypted, self._writer)
        finally:  # A damaged manifest there must not keep plaintext here.
            removed_plaintext = garbage.collect(self.plaintext, self._writer)
        return removed + removed_plaintext

    def _part(self, keys: ObjectKeys | None) -> Objects:
        return self.encrypted if keys else self.plaintext

    def _first(
        self, places: list[tuple[str, ObjectKeys | None]], digest: str | None = None
    ) -> StoredDirectory:
        def read(key: str, keys: ObjectKeys | None) -> StoredDirectory:
            return read_manifest(self._part(keys), key, keys, digest)

        for place in places:
            with suppress(Missing):
                return read(*place)
        return read(*places[0])  # It may have been encrypted between two looks.

    def _reencrypt(self, found: StoredDirectory, key: str, keys: ObjectKeys) -> None:
        if found.codec.key_id != keys.current:
            copy(found, self.encrypted, key, keys, self._writer, self._verified)
        else:  # Whoever wrote it may have died before it was durable, and its source is about to go.
            self.encrypted.sync(found.key.rpartition("/")[0])

    def _delete_plaintext(self, key: str) -> None:
        self.plaintext.delete(key)
        self.plaintext.sync(key.rpartition("/")[0])

    def _release(self, objects: Objects, name: str, claimant: str) -> list[str]:
        """Removes this claim on a template, and returns the claims that remain."""
        objects.delete(f"{_CLAIMS}/{name}-{claimant}")
        return [claim.key for claim in objects.listing(_CLAIMS) if claim.key.startswith(f"{_CLAIMS}/{name}")]

    def _newest(self, volume_id: str, keys: ObjectKeys) -> tuple[StoredDirectory, tuple[int, int]]:
        for _ in range(3):  # It may be replaced during a listing, or just after.
            for version in self._versions(volume_id)[-1:]:
                with suppress(Missing):
                    return read_manifest(self.encrypted, _version_key(volume_id, *version), keys), version
        raise Missing(f"the object store has no {VOLUMES}/{volume_id}")

    def _versions(self, volume_id: str) -> list[tuple[int, int]]:
        """Returns each save's number and how often it has been re-encrypted, oldest first."""
        folder = f"{VOLUMES}/{volume_id}"
        names = (listed.key.removeprefix(f"{folder}/") for listed in self.encrypted.listing(folder))
        return sorted((int(match[1]), int(match[2])) for match in map(_VERSION.fullmatch, names) if match)

    def _delete_versions(self, volume_id: str, versions: list[tuple[int, int]]) -> None:
        for version in versions:
            self.encrypted.delete(_version_key(volume_id, *version))


def template_key(digest: str, keys: ObjectKeys | None) -> str:
    return _owners_key(digest, keys.owner) if keys else f"{TEMPLATES}/{hex_of(digest)}"


def published_keys(digest: str) -> ObjectKeys:
    """Derives the keys of the copy that another installation can register, given only the digest."""
    return ObjectKeys(UUID(int=0), {"digest": hmac.digest(digest.encode(), b"key", "sha256").hex()})


def _owners_key(digest: str, owner: UUID) -> str:
    return f"{TEMPLATES}/{_name(digest)}/{owner}"


def _name(digest: str) -> str:
    """Derives an object name from a digest. The digest itself would open the published copy."""
    return hmac.digest(digest.encode(), b"name", "sha256").hex()


def _require_last(volume_id: str, save: int, last_save: int) -> None:
    if save < last_save:
        raise Damaged(
            f"the object store has save {save} of {volume_id}, and has lost the later save {last_save}"
        )


def _version_key(volume_id: str, save: int, copies: int) -> str:
    return f"{VOLUMES}/{volume_id}/{save}-{copies}"
