"""Uploads and downloads, beside plain TCP over the same kind of link."""

import os
from pathlib import Path

from space.bench import raw_tcp
from space.bench.baselines import BareRuntime
from space.bench.report import Row, Series, timed
from space.client import Client
from space.model.errors import HostError
from space.model.limits import MIB

_MAX_API_GROWTH_MIB = 32


class Transfers:
    def __init__(self, client: Client, bare: BareRuntime, api_pid: int) -> None:
        self._client = client
        self._bare = bare
        self._api = Path(f"/proc/{api_pid}")
        self._block = os.urandom(MIB)

    async def measure(self, size_mib: int, samples: int) -> list[Row]:
        up, down = (
            Row(
                f"{name}_of_{size_mib}_MiB", Series("ms"), Series("ms"), least_of_bare=0.5, baseline="raw TCP"
            )
            for name in ("upload", "download")
        )
        growth = Row(f"api_growth_at_{size_mib}_MiB", Series("MiB"), Series("MiB"), under=_MAX_API_GROWTH_MIB)
        with self._client.create() as sandbox:
            async with self._bare.prepared() as (machine, start):
                await start()
                await raw_tcp.start_peer(machine)
                for _ in range(samples):
                    (self._api / "clear_refs").write_text("5")  # This resets its peak.
                    before_mib, sizes = self._peak_mib(), list[int]()
                    with timed(up.space):
                        sandbox.files.write("data", (self._block for _ in range(size_mib)))
                    with timed(up.bare):
                        raw_tcp.exchange(machine, size_mib, 0)
                    with timed(down.space):
                        sandbox.files.read_into("data", lambda part: sizes.append(len(part)))  # noqa: B023
                    with timed(down.bare):
                        received = raw_tcp.exchange(machine, 0, size_mib)
                    if not sum(sizes) == received == size_mib * MIB:
                        raise HostError(f"{sum(sizes)} and {received} bytes came, not {size_mib * MIB}")
                    growth.space.samples.append(self._peak_mib() - before_mib)
                    sandbox.files.remove("data")
        return [up.as_rate(size_mib), down.as_rate(size_mib), growth]

    def _peak_mib(self) -> float:
        lines = (self._api / "status").read_text().splitlines()
        return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM:"))
