"""The runtimes that exist, and those that this worker runs."""

import logging

from space.images.artifacts import Artifacts
from space.images.catalog import Catalog, Environments
from space.model.environment import UnauthorizedEnvironment
from space.model.runtimes import Menu, Offer
from space.settings import Settings
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.qemu import Qemu

logger = logging.getLogger(__name__)


def known_runtimes() -> dict[str, type[Runtime]]:
    """In order of preference within an isolation class."""
    return {runtime.name: runtime for runtime in (Qemu,)}


class Runtimes:
    def __init__(self, settings: Settings, catalog: Catalog) -> None:
        self._artifacts = Artifacts(settings.installation.artifacts_dir)
        self._environments = Environments(settings.installation.environments_dir)
        self._running: dict[str, Runtime] = {}
        self.menu = Menu(offers=[], unavailable=dict(catalog.unavailable))
        for digest in catalog.environments:
            environment = self._environments.get(digest)
            name = environment.runtime.name
            self._artifacts.check(environment)
            self._running[digest] = known_runtimes()[name](environment, self._artifacts)
            self.menu.offers.append(Offer(name, environment.isolation, digest))
        self.menu = self.menu.preferring(settings.runtime, settings.runtime_alias)

    def get(self, digest: str) -> Runtime:
        if digest not in self._running:
            raise UnauthorizedEnvironment(f"this worker does not run the environment {digest}")
        return self._running[digest]
