"""The limits on reader machines, which bypass admission."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock
from uuid import uuid4

import pytest

from space.linux import hardware
from space.model.errors import CapacityUnavailable
from space.model.ids import IdKind
from space.rpc.worker import calls
from space.worker.builds.steps import BuildSteps
from space.worker.sandboxes.volumes import VolumeManager


def test_template_saves_clone_one_disk_for_each_organization_and_two_in_all(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 2)
    owners = {IdKind.SANDBOX.new(): owner for owner in (uuid4(), uuid4(), uuid4()) for _ in range(3)}
    active, seen = Counter(), []

    async def clone_disk(sandbox_id, directory):
        active[owners[sandbox_id]] += 1
        seen.append((active.total(), max(active.values())))
        return sandbox_id

    @asynccontextmanager
    async def reader(spec, clone):
        await asyncio.sleep(0)
        yield SimpleNamespace(agent=None, unless_ended=lambda work: work)
        active[owners[clone]] -= 1

    async def save_all():
        sandboxes, buffer = MagicMock(clone_disk=clone_disk), MagicMock()
        buffer.store.scratch = lambda: nullcontext(tmp_path)
        steps = BuildSteps(None, None, None, sandboxes, SimpleNamespace(reader=reader), None, None, buffer, 0)
        steps._layers_of = steps._templates = MagicMock()
        steps._pack = steps._make_from = AsyncMock()
        await asyncio.gather(
            *(steps.export_clone(calls.ExportClone(owner, id_)) for id_, owner in owners.items())
        )

    asyncio.run(save_all())
    assert len(seen) == len(owners)
    assert set(seen) == {(1, 1), (2, 1)}


def test_a_full_host_does_not_give_up_a_volume_that_only_its_guest_can_read(tmp_path):
    """A snapshot of format gvisor-1 has no disk for a reader."""
    pools = SimpleNamespace(with_eviction=AsyncMock(side_effect=CapacityUnavailable("the host is full")))
    cache = SimpleNamespace(use=lambda snapshot: nullcontext(tmp_path))
    volumes = VolumeManager(None, None, MagicMock(), pools, None, cache, AsyncMock(), None)
    with pytest.raises(CapacityUnavailable):
        asyncio.run(volumes._read_all(None, MagicMock(), ["mount"], tmp_path))
