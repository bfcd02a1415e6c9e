"""Frees an idle virtual machine's page cache, which the host cannot tell from memory in use."""

import asyncio
from contextlib import suppress
from pathlib import Path

IDLE_S = 60
MIN_GROWTH_BYTES = 32 * 2**20
_IDLE_SHARE_OF_A_CORE = 0.02
# The agent serves no call during a step.
_STEP_BYTES = 8 * 2**20


class PageCacheReclaimer:
    """Looks once a minute, but only while the workload's cgroup is in use."""

    def __init__(self, tasks: asyncio.TaskGroup, workload: Path) -> None:
        self._tasks = tasks
        self._workload = workload
        self._task: asyncio.Task[None] | None = None
        self._was_used = False
        self._kept_bytes = 0

    def note_restore(self) -> None:
        """What is cached now is in the snapshot's file, where the host shares it and can drop it."""
        self._kept_bytes = self._cached_bytes()
        self.note_use()

    def note_use(self) -> None:
        self._was_used = True
        if not self._task or self._task.done():
            self._task = self._tasks.create_task(self._watch())

    async def _watch(self) -> None:
        with suppress(OSError):  # An error here must not end the agent.
            while self._was_used or self._read("cgroup.events")["populated"]:
                self._was_used, before_us = False, self._read("cpu.stat")["usage_usec"]
                await asyncio.sleep(IDLE_S)
                if self._read("cpu.stat")["usage_usec"] - before_us > _IDLE_SHARE_OF_A_CORE * IDLE_S * 1e6:
                    self._was_used = True
                elif self._cached_bytes() > self._kept_bytes + MIN_GROWTH_BYTES:
                    await self._reclaim()

    async def _reclaim(self) -> None:
        """Frees all of it: the kernel begins with the oldest pages, which cost the host nothing."""
        with suppress(BlockingIOError):  # The kernel found less than a step.
            for _ in range(self._cached_bytes() // _STEP_BYTES):
                if self._was_used:
                    return
                (self._workload / "memory.reclaim").write_text(str(_STEP_BYTES))
                await asyncio.sleep(0.01)
        self._kept_bytes = self._cached_bytes()

    def _cached_bytes(self) -> int:
        """Without what processes have mapped, and without files that exist only in memory."""
        stat = self._read("memory.stat")
        return max(stat["active_file"] + stat["inactive_file"] - stat["file_mapped"], 0)

    def _read(self, name: str) -> dict[str, int]:
        lines = (self._workload / name).read_text().splitlines()
        return {key: int(value) for key, value in map(str.split, lines)}
