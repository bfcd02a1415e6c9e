import asyncio

import pytest

from space.images.layers.tool.limits import BadArchive
from space.images.layers.tool.spans import Scratch
from space.model.errors import CapacityUnavailable, InvalidRequest
from space.model.limits import MIB
from space.worker.builds.disk_reservations import DiskReservations

pytestmark = pytest.mark.anyio

MAX_MIB = 1000


@pytest.fixture
def anyio_backend():
    return "asyncio"


def reservations(free_mib):
    return DiskReservations(lambda: free_mib * MIB, MAX_MIB * MIB)


@pytest.mark.parametrize(
    ("free_mib", "allowed_mib", "at_once"), [(900, 100, 3), (600, 100, 2), (599, 100, 1), (150, 50, 1)]
)
async def test_builds_unpack_together_if_the_disk_has_room_for_what_they_expect(
    free_mib, allowed_mib, at_once
):
    disk, holders, most = reservations(free_mib), [], []

    async def unpack(allowed):
        holders.append(allowed)
        await asyncio.sleep(0)
        most.append(len(holders))
        return holders.pop()

    assert await asyncio.gather(*(disk.run(36 * MIB, unpack) for _ in range(5))) == [allowed_mib * MIB] * 5
    assert max(most) == at_once


@pytest.mark.parametrize(
    ("free_mib", "size_mib", "limits_mib", "complaint"),
    [
        (9000, 64, [64], None),
        (9000, 65, [64, MAX_MIB], None),
        (900, 300, [64, 300], None),
        (900, 301, [64, 300], "has room to unpack 300 MiB"),
        (90, 31, [30], "has room to unpack 30 MiB"),
        (9000, MAX_MIB + 1, [64, MAX_MIB], f"limit of {MAX_MIB} MiB$"),
    ],
)
async def test_an_archive_that_expands_further_than_expected_gets_more(
    tmp_path, free_mib, size_mib, limits_mib, complaint
):
    async def unpack(allowed):
        limits.append(allowed // MIB)
        try:
            Scratch(str(scratch), allowed).store_sparse(size_mib * MIB, [])
        except BadArchive as error:
            raise InvalidRequest(str(error)) from None

    (scratch := tmp_path / "scratch").touch()
    limits, running = [], reservations(free_mib).run(0, unpack)
    if complaint:
        with pytest.raises(InvalidRequest, match=complaint):
            await running
    else:
        await running
    assert limits == limits_mib


async def test_a_bad_archive_is_read_once():
    async def unpack(allowed):
        limits.append(allowed)
        raise InvalidRequest("it is cut short")

    limits = []
    with pytest.raises(InvalidRequest, match=r"^it is cut short$"):
        await reservations(9000).run(0, unpack)
    assert len(limits) == 1


async def test_a_full_disk_refuses_a_build():
    with pytest.raises(CapacityUnavailable, match="no room for a build"):
        await reservations(1).run(0, asyncio.sleep)
