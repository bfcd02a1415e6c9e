"""Our Pods as Kubernetes last reported them: one list, and then a watch."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakValueDictionary

from space.control.scheduler.kubernetes.client import Kubernetes
from space.control.scheduler.kubernetes.pods import Pod
from space.model.errors import SpaceError

_WATCH_FOR_S = 60

logger = logging.getLogger(__name__)


class Informer:
    def __init__(self, kubernetes: Kubernetes) -> None:
        self.pods: dict[str, Pod] = {}
        self.pooled: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        """By their pool's key."""
        self.is_current = False
        self.on_change: Callable[[Pod], None] = lambda _: None
        self._kubernetes = kubernetes
        self._waiters: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except SpaceError as error:
                logger.warning("cannot watch the Pods: %s", error)
            except Exception:
                logger.exception("cannot watch the Pods")
            self.is_current = False
            await asyncio.sleep(1)

    async def wait_change(self, name: str) -> None:
        await self._waiters.setdefault(name, asyncio.Event()).wait()

    async def _follow(self) -> None:
        listed, version = await self._kubernetes.every_pod()
        for gone in self.pods.keys() - {pod.name for pod in listed}:
            self._update(self.pods[gone], exists=False)
        for pod in listed:
            self._update(pod, exists=True)
        self.is_current = True
        while True:
            # Without bookmarks, a quiet watch's version would expire, and every Pod be listed again.
            async for change in self._kubernetes.changes(version, _WATCH_FOR_S):
                if change.pod:
                    self._update(change.pod, exists=change.exists)
                version = change.version

    def _update(self, pod: Pod, *, exists: bool) -> None:
        if (before := self.pods.pop(pod.name, None)) and before.pool:
            del self.pooled[before.pool][pod.name]
            if not self.pooled[before.pool]:
                del self.pooled[before.pool]
        if exists:
            self.pods[pod.name] = pod
            if pod.pool:
                self.pooled[pod.pool][pod.name] = pod
        if waiters := self._waiters.pop(pod.name, None):
            waiters.set()
        self.on_change(pod)
