"""How long the agent under gVisor waits, after it has killed a hog, before it may kill another process."""

import asyncio
from unittest import mock

import pytest

from space.guest.kernels import gvisor

TOTAL_PAGES, HOG, SURVIVOR = 32_768, 7, 8


@pytest.mark.parametrize(
    ("hog_mib", "survivor_pages", "is_freed"),
    [(1024, 100, True), (1024, TOTAL_PAGES + 1, False), (10, 100, False)],
    ids=["a large hog", "a second hog", "memory that was not the victim's"],
)
def test_it_waits_for_a_slow_release_only_if_that_can_end_the_shortage(
    monkeypatch, hog_mib, survivor_pages, is_freed
):
    looks_until_freed, sleep = 400, mock.AsyncMock()

    def sysconf(name):
        return TOTAL_PAGES if name == "SC_PHYS_PAGES" or sleep.await_count >= looks_until_freed else 0

    monkeypatch.setattr(gvisor, "os", mock.Mock(sysconf=sysconf))
    monkeypatch.setattr(gvisor, "asyncio", mock.Mock(sleep=sleep))
    monkeypatch.setattr(gvisor, "members_of", lambda _: [SURVIVOR])
    monkeypatch.setattr(gvisor, "_resident_pages", {SURVIVOR: survivor_pages}.get)
    asyncio.run(gvisor._wait_freed(HOG, hog_mib))
    assert (sleep.await_count == looks_until_freed) if is_freed else (sleep.await_count < 110)
