"""Readers of a large volume, beside readers of a small one."""

import os
import shutil
from contextlib import ExitStack

from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import timed
from space.client import Client, Sandbox
from space.model.errors import HostError
from space.model.limits import MIB
from space.worker.storage.local_store import LocalStore

_READERS = 10
_FILE_MIB = 10


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    client, size_mib = testbed.client, plan.volume_files_mib
    first = Row("first_reader", f"First reader of {size_mib} MiB")
    further = Row("further_reader", "Each further reader", baseline_name="a reader of 1 MiB", max_ratio=1.25)
    disk = Row(
        "ten_readers_disk",
        f"Disk of {_READERS} readers",
        Series("MB"),
        Series("MB"),
        baseline_name="the first reader",
        max_ratio=1.5,
    )
    # Both have one size, so the second writer leaves the base snapshot for every reader.
    for name, files_mib in (("large", size_mib), ("small", 1)):
        client.volumes.create(name, size_mib=max(2 * size_mib, 1024))
        _fill(client, name, files_mib)
    _start_reader(client, "small", 1, Series()).delete()
    before_mb = _used_mb(testbed)
    with ExitStack() as readers:
        readers.enter_context(_start_reader(client, "large", size_mib, first.space))
        disk.baseline.samples.append(_used_mb(testbed) - before_mb)
        for _ in range(_READERS - 1):
            _start_reader(client, "small", 1, further.baseline).delete()
            readers.enter_context(_start_reader(client, "large", size_mib, further.space))
        disk.space.samples.append(_used_mb(testbed) - before_mb)
    for name in ("large", "small"):
        client.volumes.delete(name)
    return [first, further, disk]


def _fill(client: Client, volume: str, size_mib: int) -> None:
    with client.create(volumes={"/data": volume}) as writer:
        for offset_mib in range(0, size_mib, _FILE_MIB):
            writer.files.write(f"/data/{offset_mib}", os.urandom(min(_FILE_MIB, size_mib - offset_mib) * MIB))


def _start_reader(client: Client, volume: str, size_mib: int, series: Series) -> Sandbox:
    with timed(series):
        reader = client.create(volumes={"/data": f"{volume}:ro"})
    if (found := sum(file.size_bytes for file in reader.files.list("/data"))) != size_mib * MIB:
        raise HostError(f"a reader has {found} bytes of files, not {size_mib * MIB}")
    return reader


def _used_mb(testbed: Testbed) -> float:
    """Asks the filesystem, since `du` counts shared blocks in every file that has them."""
    LocalStore(testbed.installation).give_back()
    return shutil.disk_usage(testbed.installation.store_dir).used / 1e6
