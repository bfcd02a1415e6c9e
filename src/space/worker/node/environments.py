"""The environments that this worker has: those that it offers, and older ones that snapshots still need."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from space.images.artifacts import Artifacts
from space.images.catalog import Catalog, Environments, read_catalog
from space.installation import Installation
from space.linux import files, hardware
from space.model.environment import Environment, HostCapabilities, UnusableEnvironment
from space.model.errors import HostError, SpaceError
from space.model.runtimes import AvailableRuntimes, RuntimeInfo
from space.rpc.worker.messages import EnvironmentStatus
from space.settings import Settings
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.registry import known_runtimes
from space.worker.storage import pins

logger = logging.getLogger(__name__)


class Runtimes:
    """Holds a runtime for each environment that is intact and that this host can run."""

    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self.statuses: list[EnvironmentStatus] = []
        self._settings = settings
        self._runtimes: dict[str, Runtime] = {}
        self._problems: dict[str, SpaceError] = {}
        self._stored = stored = Environments(settings.installation.environments_dir)
        self._classes = {
            name: runtime
            for name, runtime in known_runtimes()[0].items()
            if not settings.runtimes or name in settings.runtimes
        }
        formats = {name: runtime.snapshot_formats for name, runtime in self._classes.items()}
        self._host = HostCapabilities(
            platform=hardware.host_platform(),
            cpu_features=frozenset(hardware.cpu_features()),
            snapshot_host=hardware.snapshot_host(),
            min_isolation=settings.min_isolation,
            snapshot_formats=formats,
        )

        available = AvailableRuntimes(usable=[], unavailable=dict(catalog.unavailable))
        for digest in dict.fromkeys([*catalog.environments, *stored.digests()]):
            environment: Environment | None = None
            try:
                environment = stored.get(digest)
                self.admit(environment)
                if digest in catalog.environments:
                    available.usable.append(
                        RuntimeInfo(environment.runtime.name, environment.isolation, digest)
                    )
            except UnusableEnvironment as error:
                logger.warning("environment %s cannot be used: %s", digest, error)
                self._problems[digest] = error
                if environment and digest in catalog.environments:
                    available.unavailable[environment.runtime.name] = error.message
            problem = self._problems.get(digest)
            self.statuses.append(
                EnvironmentStatus(digest, environment, problem.to_json() if problem else None)
            )
        if not available.usable:
            raise HostError(
                "; ".join(["no runtime can be used", *map(str, self._problems.values())]),
                hint="Run `space setup`.",
            )
        self.available = available.preferring(settings.runtime, settings.runtime_alias)

    def admit(self, environment: Environment) -> None:
        """Checks an environment and adds its runtime. It blocks."""
        Artifacts(self._settings.installation.artifacts_dir).check(environment)
        self._host.authorize(environment)
        runtime_class = self._classes[environment.runtime.name]
        self._runtimes[environment.digest] = runtime_class(environment, self._settings)

    def forget(self, digest: str) -> None:
        self._runtimes.pop(digest, None)
        self._problems.pop(digest, None)
        self.statuses = [status for status in self.statuses if status.digest != digest]

    def get(self, digest: str) -> Runtime:
        """Also pins the environment, for the call in progress."""
        pins.take(self._stored.path(digest))
        if digest not in self._runtimes:
            raise self._problems.get(digest) or Environments.absent(digest)
        return self._runtimes[digest]


def remove_environments(installation: Installation, digests: Iterable[str]) -> None:
    """Removes those of the environments that the catalog does not name, and artifacts that none uses."""
    stored = Environments(installation.environments_dir)
    # Not while set-up is adding some; and not if one cannot be read, since it might need any of them.
    with (
        suppress(BlockingIOError, UnusableEnvironment),
        files.locked(installation.artifacts_lock, wait=False),
    ):
        for digest in set(digests) - set(read_catalog(installation).environments):
            stored.remove(digest)
        used = {artifact for digest in stored.digests() for artifact in stored.get(digest).artifacts}
        Artifacts(installation.artifacts_dir).keep_only(used)
