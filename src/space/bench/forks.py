"""A fork of a sandbox that has many files, beside one of a sandbox that has none."""

import os

from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import timed
from space.client import Client
from space.model.errors import HostError
from space.model.limits import MIB

_FILE_MIB = 10


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    size_mib = plan.fork_files_mib
    row = Row(
        f"fork_with_{size_mib}_MiB_of_files",
        f"Fork with {size_mib} MiB of files",
        baseline_name="a fork with none",
        max_ratio=1.5,
    )
    for _ in range(plan.slow_samples):
        _time_first_fork(testbed.client, 0, row.baseline)
        _time_first_fork(testbed.client, size_mib, row.space)
    return [row]


def _time_first_fork(client: Client, size_mib: int, series: Series) -> None:
    """Each sample has a new sandbox, since a later fork could reuse what the first one saved."""
    with client.create() as sandbox:
        sandbox.files.mkdir("files")
        for offset_mib in range(0, size_mib, _FILE_MIB):
            sandbox.files.write(
                f"files/{offset_mib}", os.urandom(min(_FILE_MIB, size_mib - offset_mib) * MIB)
            )
        with timed(series):
            [child] = sandbox.fork()
        with child:
            if (found := sum(file.size_bytes for file in child.files.list("files"))) != size_mib * MIB:
                raise HostError(f"a fork has {found} bytes of files, not {size_mib * MIB}")
