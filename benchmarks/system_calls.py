"""Work with many system calls, in a sandbox and under runc on the same root filesystem, taking turns."""

import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from space.cli.output import print_table
from space.linux.commands import run
from space.model.ids import IdKind
from space.worker.storage.local_store import LocalStore
from tests.harness.server import installed

ROUNDS = 5

# For each: a preparation that is not timed, and the work.
WORK = {
    "Start 200 programs": (":", "for _ in {1..200}; do /bin/true; done"),
    "git add of 2,000 small files": ("git init -q; for n in {1..2000}; do echo $n >$n; done", "git add ."),
    "A loop in Python": (":", "python3 -c 'for _ in range(10_000_000): pass'"),
}
# Timed from inside, so that neither side's start counts.
_SCRIPT = 'cd "$(mktemp -d -p /root)"; {}; began=$EPOCHREALTIME; {}; echo $began $EPOCHREALTIME'


def under_runc(bundle: Path, argv: list[str]) -> str:
    config = json.loads((bundle / "config.json").read_text())
    config["root"]["readonly"] = False
    config["process"] |= {"terminal": False, "args": argv}
    (bundle / "config.json").write_text(json.dumps(config))
    return run(["runc", "--root", "state", "run", IdKind.SANDBOX.new()], cwd=bundle).decode()


def elapsed_ms(output: str) -> float:
    began, ended = map(float, output.split())
    return (ended - began) * 1000


def main(runtime: str = "gvisor") -> None:
    table = [("Work", "Sandbox, ms", "runc, ms", "Ratio", "Lowest", "Highest")]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(installed(scratch / "data", runtimes=runtime))
        server.up()
        sandbox = stack.enter_context(server.client.create())
        [root] = LocalStore(server.installation).roots_dir.glob("[!.]*")
        (bundle := scratch / "bundle").mkdir()
        run(["cp", "-a", root, bundle / "rootfs"], timeout_s=600)
        run(["runc", "spec"], cwd=bundle)
        for name, steps in WORK.items():
            argv = ["bash", "-ec", _SCRIPT.format(*steps)]
            rounds = [
                (elapsed_ms(sandbox.run(argv).check().stdout), elapsed_ms(under_runc(bundle, argv)))
                for _ in range(ROUNDS)
            ]
            times = [statistics.median(side) for side in zip(*rounds, strict=True)]
            ratios = [ours / theirs for ours, theirs in rounds]
            spread = (statistics.median(ratios), min(ratios), max(ratios))
            table.append((name, *(f"{ms:.0f}" for ms in times), *(f"{ratio:.1f}" for ratio in spread)))
    print_table(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
