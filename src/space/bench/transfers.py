"""Uploads and downloads, beside `dd` on the same file in the guest."""

import os
import re
import time
from pathlib import Path

from space.bench.plan import Plan
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import SETTLE_S, timed
from space.client import Sandbox
from space.host import services
from space.model.errors import HostError
from space.model.limits import MIB

_MAX_API_GROWTH_MIB = 32
_FILE = "data"


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    api = services.running(testbed.installation, "api")
    assert api
    rows = []
    for size_mib in plan.transfers_mib:
        with testbed.client.create() as sandbox:
            rows += _measure_size(sandbox, Path(f"/proc/{api.pid}"), size_mib, plan.slow_samples)
    return rows


def _measure_size(sandbox: Sandbox, api: Path, size_mib: int, samples: int) -> list[Row]:
    up, down = (
        Row(
            f"{name.lower()}_of_{size_mib}_MiB",
            f"{name} of {size_mib} MiB",
            baseline_name="dd",
            min_ratio=0.7,
        )
        for name in ("Upload", "Download")
    )
    growth = Row(
        f"api_growth_at_{size_mib}_MiB",
        "The API server's growth meanwhile",
        Series("MiB"),
        under=_MAX_API_GROWTH_MIB,
    )
    block, received = os.urandom(MIB), list[int]()
    for _ in range(samples):
        (api / "clear_refs").write_text("5")  # This resets its peak.
        before_mib = _peak_mib(api)
        # Synced, as an upload is.
        up.baseline.samples.append(
            _dd_ms(sandbox, size_mib, ["if=/dev/zero", f"of={_FILE}", f"count={size_mib}", "conv=fsync"])
        )
        _remove_file(sandbox)
        with timed(up.space):
            sandbox.files.write(_FILE, (block for _ in range(size_mib)))
        received.clear()
        with timed(down.space):
            sandbox.files.read_into(_FILE, lambda part: received.append(len(part)))
        if sum(received) != size_mib * MIB:
            raise HostError(f"{sum(received)} bytes came, not {size_mib * MIB}")
        # Always second, so that any gain from the page cache is the baseline's.
        down.baseline.samples.append(_dd_ms(sandbox, size_mib, [f"if={_FILE}", "of=/dev/null"]))
        growth.space.samples.append(_peak_mib(api) - before_mib)
        _remove_file(sandbox)
    return [up.as_rate(size_mib), down.as_rate(size_mib), growth]


def _dd_ms(sandbox: Sandbox, size_mib: int, operands: list[str]) -> float:
    """Returns the time that dd reports, which leaves out starting it."""
    time.sleep(SETTLE_S)
    summary = sandbox.run(["dd", "bs=1M", *operands], env={"LC_ALL": "C"}).check().stderr
    if not (found := re.search(rf"^{size_mib * MIB} bytes .*copied, (\S+) s", summary, re.MULTILINE)):
        raise HostError(f"dd did not report a copy of {size_mib * MIB} bytes")
    return float(found[1]) * 1000


def _remove_file(sandbox: Sandbox) -> None:
    """The removal is synced, so the next write does not pay for it."""
    sandbox.run(f"rm {_FILE} && sync").check()


def _peak_mib(process: Path) -> float:
    lines = (process / "status").read_text().splitlines()
    return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM:"))
