"""The object store: a directory, or a bucket. An object is durable after `put` and then `sync`."""

import logging
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import ClassVar, NamedTuple

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import LocalStore, S3Store

from space.linux import files
from space.model.errors import OperationFailed
from space.model.limits import MIB
from space.model.text import printable
from space.settings import Settings
from space.storage.s3 import S3Client

STAGING = "staging"

_PARTS = ("v1", "v2")
_FULL = re.compile("No space left|Disk quota|Insufficient Storage|StorageFull|QuotaExceeded", re.IGNORECASE)
_WRONG_REGION = re.compile("redirect without LOCATION|AuthorizationHeaderMalformed|InvalidRegion")

logger = logging.getLogger(__name__)


class StoreError(OperationFailed):
    reason: ClassVar[str]

    def __init__(self, message: str, /) -> None:
        super().__init__(message, reason=self.reason)


class Unreachable(StoreError):
    reason = "store_unreachable"


class Full(StoreError):
    reason = "store_full"


class Damaged(StoreError):
    reason = "store_damaged"


class Missing(Damaged):
    """There is no such manifest."""


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    modified: datetime
    """By the store's clock."""
    version: str | None


class Objects:
    def __init__(self, store: Callable[[], LocalStore | S3Store], prefix: str = "") -> None:
        self._get_store = store
        self._prefix = prefix

    @property
    def _store(self) -> LocalStore | S3Store:
        return self._get_store()

    def find(self, key: str) -> ObjectInfo | None:
        with _ignore_missing():
            found = self._store.head(self._prefix + key)
            return ObjectInfo(key, found["last_modified"], found["e_tag"])
        return None

    def get(self, key: str, max_bytes: int) -> bytes | None:
        with _ignore_missing():
            reply = self._store.get(self._prefix + key)
            if reply.meta["size"] > max_bytes:
                raise Damaged(f"{key} in the object store exceeds {max_bytes} bytes")
            return bytes(reply.bytes())
        return None

    def listing(self, folder: str) -> Iterator[ObjectInfo]:
        with _translate_errors():
            for page in self._store.list(self._prefix + folder, chunk_size=1000):
                for found in page:
                    yield ObjectInfo(
                        found["path"].removeprefix(self._prefix), found["last_modified"], found["e_tag"]
                    )

    def put(self, key: str, data: bytes) -> str | None:
        """Writes an object, and returns its version."""
        with _translate_errors():
            return self._store.put(self._prefix + key, data, use_multipart=False)["e_tag"]

    def sync(self, folder: str) -> None:
        """Makes a folder's new objects durable. In a bucket they already are."""

    def delete(self, key: str) -> None:
        with _ignore_missing():
            self._store.delete(self._prefix + key)


class _Directory(Objects):
    """A local store that syncs. obstore does not, and every later writer would trust a torn chunk."""

    def __init__(self, root: Path, reserve_mib: int) -> None:
        with _translate_errors():
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            store = LocalStore(root)
        super().__init__(lambda: store)
        self._root = root
        self._reserve_mib = reserve_mib

    def put(self, key: str, data: bytes) -> str | None:
        staged = f"{STAGING}/{secrets.token_hex(16)}"
        try:
            with _translate_errors():
                # The database may be on the same disk.
                if data and shutil.disk_usage(self._root).free - len(data) < self._reserve_mib * MIB:
                    raise Full(f"the object store is full: its disk has under {self._reserve_mib} MiB free")
                version = self._store.put(staged, data, use_multipart=False)["e_tag"]
                files.sync(self._root / staged)
                self._store.rename(staged, key)
                return version
        except StoreError:
            self.delete(staged)
            raise

    def sync(self, folder: str) -> None:
        with _ignore_missing():
            for directory in (Path(folder), *Path(folder).parents, Path("..")):
                files.sync(self._root / directory)

    def delete(self, key: str) -> None:
        super().delete(key)
        if key.count("/") > 1:
            with suppress(OSError):  # It is not empty. A put makes it again.
                (self._root / key).parent.rmdir()


class Parts(NamedTuple):
    """A store's two parts. They share no object, so a release that knows only the first harms neither."""

    plaintext: Objects
    encrypted: Objects


def open_objects(settings: Settings, url: str | None = None) -> Parts:
    """Opens the installation's store or, with `url`, another that the same credentials open."""
    url = url or settings.object_store or str(settings.installation.objects_dir)
    if not url.startswith("s3://"):
        return Parts(*(_Directory(Path(url) / part, settings.disk_reserve_mib) for part in _PARTS))
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = S3Client(settings, bucket, prefix.strip("/"))
    return Parts(*(Objects(client.store, f"{part}/") for part in _PARTS))


@contextmanager
def _ignore_missing() -> Iterator[None]:
    with _translate_errors():
        try:
            yield
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Maps failures to StoreError. Tenants read these messages, so the address is only in the log."""
    try:
        yield
    except (BaseError, OSError) as error:
        # Not the reply's body, which can quote the request's headers.
        logger.warning("the object store failed: %s", printable(re.split("[<\n]", str(error))[0]))
        if _FULL.search(str(error)):
            raise Full("the object store is full") from None
        if _WRONG_REGION.search(str(error)):
            raise Unreachable("the bucket is in another region; check s3_region and s3_endpoint") from None
        if isinstance(error, PermissionDeniedError | UnauthenticatedError | PermissionError):
            raise Unreachable("the object store refuses this server's credentials") from None
        if "NoSuchBucket" in str(error):
            raise Unreachable("the object store has no such bucket") from None
        raise Unreachable("the object store cannot be reached; the worker's log has the details") from None
