"""Collects garbage at an operator's request."""

from dataclasses import dataclass

from space.control.controllers import expiry
from space.control.controllers.garbage import GarbageCollector
from space.control.services.base import Service
from space.settings import Settings


@dataclass
class GarbageService(Service):
    _collector: GarbageCollector | None
    _settings: Settings

    async def collect(self) -> dict[str, int]:
        """Returns how many of each kind of thing it removed."""
        assert self._collector  # A data plane has none, and no such route.
        removed = {"records": await expiry.prune(self._database, self._settings)}
        return removed | await self._collector.collect() | {"chunks": await self._collector.sweep()}
