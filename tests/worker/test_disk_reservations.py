import asyncio

import pytest

from space.model.errors import CapacityUnavailable
from space.model.limits import MIB
from space.worker.builds.disk_reservations import DiskReservations


@pytest.mark.parametrize(
    ("free_mib", "allowed_mib", "at_once"), [(900, 100, 3), (600, 100, 2), (599, 100, 1), (150, 50, 1)]
)
def test_builds_unpack_together_only_if_the_disk_has_room_for_all(free_mib, allowed_mib, at_once):
    reservations, holders, most = DiskReservations(lambda: free_mib * MIB, 100 * MIB), set(), []

    async def unpack(number):
        async with reservations.hold() as allowed:
            holders.add(number)
            await asyncio.sleep(0)
            most.append(len(holders))
            holders.remove(number)
            return allowed

    async def unpack_all():
        return await asyncio.gather(*map(unpack, range(5)))

    assert asyncio.run(unpack_all()) == [allowed_mib * MIB] * 5
    assert max(most) == at_once


def test_a_full_disk_refuses_a_build():
    async def unpack():
        async with DiskReservations(lambda: MIB, 100 * MIB).hold():
            pass

    with pytest.raises(CapacityUnavailable, match="no room for a build"):
        asyncio.run(unpack())
