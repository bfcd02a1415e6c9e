"""When the agent frees a virtual machine's page cache. Plain files stand in for the cgroup's."""

import asyncio
from unittest import mock

import pytest

from space.guest.kernels import page_cache

MIB = 2**20


@pytest.mark.parametrize(
    ("restored_mib", "cached_mib", "mapped_mib", "each_minute", "is_freed"),
    [
        (0, 200, 0, "nothing", True),
        (300, 400, 0, "nothing", True),
        (300, 320, 0, "nothing", False),
        (0, 200, 190, "nothing", False),
        (0, 200, 0, "a call", False),
        (0, 200, 0, "a job", False),
    ],
)
def test_it_frees_only_a_cache_that_has_grown_and_is_idle(
    tmp_path, monkeypatch, restored_mib, cached_mib, mapped_mib, each_minute, is_freed
):
    minutes = 0

    def set_cache(size_mib, mapped_mib):
        stat = f"active_file 0\ninactive_file {size_mib * MIB}\nfile_mapped {mapped_mib * MIB}\n"
        (tmp_path / "memory.stat").write_text(stat)

    async def run():
        async def sleep(seconds):
            nonlocal minutes
            minutes += seconds == page_cache.IDLE_S
            set_cache(cached_mib, mapped_mib)
            if minutes == 4:  # The busy guests have now been looked at three times.
                raise asyncio.CancelledError
            if each_minute == "a call":
                reclaimer.note_use()
            if each_minute == "a job":
                (tmp_path / "cpu.stat").write_text(f"usage_usec {minutes * 6_000_000}\n")

        monkeypatch.setattr(page_cache, "asyncio", mock.Mock(sleep=sleep))
        async with asyncio.TaskGroup() as tasks:
            reclaimer = page_cache.PageCacheReclaimer(tasks, tmp_path)
            reclaimer.note_restore()

    (tmp_path / "cgroup.events").write_text("populated 0\n")
    (tmp_path / "cpu.stat").write_text("usage_usec 0\n")
    set_cache(restored_mib, 0)
    asyncio.run(run())
    assert (tmp_path / "memory.reclaim").exists() == is_freed
    assert minutes == (1 if each_minute == "nothing" else 4)  # An empty guest is not woken again.
