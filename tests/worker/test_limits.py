import asyncio

import pytest

from space.installation import Installation
from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import FailedPrecondition, RateLimited
from space.model.ids import uuid7
from space.model.limits import MIB
from space.model.shape import Shape
from space.settings import Settings
from space.worker.builds import blobs
from space.worker.node.capacity import Capacity
from space.worker.storage.disk_buffer import DiskBuffer
from space.worker.storage.local_store import LocalStore


@pytest.fixture
def store(tmp_path):
    """In a plain directory, since nothing here clones a file."""
    made = LocalStore(Installation(tmp_path))
    for directory in (made.scratch_dir, made.blobs_dir):
        directory.mkdir(parents=True)
    return made


def test_a_sandbox_has_at_most_four_vcpus_for_each_core(store, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 3)
    settings = Settings(memory_capacity_mib=1024, disk_reserve_mib=0)
    capacity = Capacity(settings, Cgroup(True, {"memory": store.scratch_dir}), store)
    capacity.check(Shape(12, 1, 1), 1, 1)
    with pytest.raises(FailedPrecondition, match="at most 12 vCPUs") as refused:
        capacity.check(Shape(13, 1, 1), 1, 1)
    assert refused.value.details["field"] == "resources.vcpu"


def test_an_organizations_uploads_are_refused_until_one_ends(store, monkeypatch):
    monkeypatch.setattr(blobs, "_MAX_AT_ONCE", 2)
    uploads, busy, may_end = blobs.Blobs(DiskBuffer(store, 0), MIB), uuid7(), asyncio.Event()

    async def parts(is_slow=False):
        yield b"content"
        if is_slow:
            await may_end.wait()

    async def check():
        slow = asyncio.gather(*(uploads.receive(busy, parts(is_slow=True)) for _ in range(2)))
        await asyncio.sleep(0)
        with pytest.raises(RateLimited, match="already has 2 uploads under way"):
            await uploads.receive(busy, parts())
        digest = await uploads.receive(uuid7(), parts())
        may_end.set()
        assert await slow == [digest, digest]
        assert await uploads.receive(busy, parts()) == digest

    asyncio.run(check())
