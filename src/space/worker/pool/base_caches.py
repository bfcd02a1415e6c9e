"""What the collector may remove of base snapshots and environments, and what keeps each."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from space.images.artifacts import Artifacts
from space.images.catalog import Environments, read_catalog
from space.installation import Installation
from space.model.environment import UnusableEnvironment
from space.model.errors import HostError
from space.rpc.worker.messages import MachineSpec
from space.worker.node.environments import Runtimes, remove_environments
from space.worker.pool import base_snapshots
from space.worker.storage import snapshots
from space.worker.storage.collector import Cache, disk_bytes
from space.worker.storage.local_store import LocalStore


class BaseCache(Cache):
    def __init__(self, installation: Installation, store: LocalStore) -> None:
        super().__init__("base_snapshots", store.bases_dir)
        self._certificate = installation.certificate()
        self._environments = Environments(installation.environments_dir)

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        return [self.directory / base_snapshots.name_of(spec, self._certificate)]

    def needs(self, path: Path) -> Iterable[Path]:
        return map(self._environments.path, _environments_of([path]))


class EnvironmentCache(Cache):
    """The outdated environments. A stored snapshot's is in the object store, where a wake finds it."""

    def __init__(self, installation: Installation, store: LocalStore, runtimes: Runtimes) -> None:
        super().__init__("environments", installation.environments_dir)
        self._installation = installation
        self._store = store
        self._runtimes = runtimes
        self._stored = Environments(self.directory)
        self._offered = read_catalog(installation).environments

    def paths(self) -> Iterable[Path]:
        return map(self._stored.path, set(self._stored.digests()) - self._current())

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        return [self._stored.path(spec.environment)]

    def measure(self, path: Path) -> int:
        own = self._artifacts_of([_digest_of(path)]) - self._artifacts_of(self._current())
        return disk_bytes(path, *map(Artifacts(self._installation.artifacts_dir).path, own))

    def detach(self, path: Path, trash: Path) -> bool:
        # The snapshot of a fork is never stored, so its environment may not be either.
        if (digest := _digest_of(path)) in _environments_of(self._store.snapshots_dir.glob("[!.]*")):
            return False
        remove_environments(self._installation, [digest])
        if path.exists():
            return False
        self._runtimes.forget(digest)
        return True

    def _current(self) -> set[str]:
        """Set-up may have made later ones since this worker started."""
        return {*self._offered, *read_catalog(self._installation).environments}

    def _artifacts_of(self, digests: Iterable[str]) -> set[str]:
        found: set[str] = set()
        for digest in digests:
            with suppress(UnusableEnvironment):
                found.update(self._stored.get(digest).artifacts)
        return found


def _digest_of(environment: Path) -> str:
    return f"sha256:{environment.stem}"


def _environments_of(saved: Iterable[Path]) -> Iterator[str]:
    for snapshot in saved:
        with suppress(FileNotFoundError, HostError):
            yield snapshots.spec_of(snapshot).environment
