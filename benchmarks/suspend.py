"""A suspend and a wake under gVisor, in the last release and in this checkout, taking turns."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from space import Client
from space.cli.output import print_table
from tests.harness.server import Server, installed
from tests.upgrade.release import Release

ROUNDS = 9
TARGET = 1.15
_CHANGED_BYTES = 10_000_000


class Subject:
    """A sandbox that is filled as `space bench` fills one."""

    def __init__(self, stack: ExitStack, server: Server, memory_mib: int) -> None:
        self.samples_ms: defaultdict[str, list[float]] = defaultdict(list)
        self._server = server
        installation = server.installation
        url, key = installation.url_file.read_text(), installation.api_key_file.read_text().strip()
        client = stack.enter_context(Client(url, key))
        self._sandbox = stack.enter_context(client.create(memory_mib=memory_mib))
        self._sandbox.run(f"head -c {memory_mib // 4}M /dev/urandom >/dev/shm/data").check()
        self._sandbox.suspend()  # The first also stores the template and the environment.
        self._sandbox.wake()

    def measure(self, number: int) -> None:
        sandbox = self._sandbox
        sandbox.run(f"head -c {_CHANGED_BYTES} /dev/urandom >/root/changed-{number}").check()
        self._time("Suspend", sandbox.suspend)
        self._time("Wake from the cache", sandbox.wake)
        sandbox.suspend()
        assert self._server.cached()
        self._server.empty_cache()
        self._time("Wake from the store", sandbox.wake)

    def _time(self, name: str, call: Callable[[], object]) -> None:
        began = time.perf_counter()
        call()
        self.samples_ms[name].append((time.perf_counter() - began) * 1000)


def main(memory_mib: int = 256) -> None:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch.chmod(0o755)
        old, new = (stack.enter_context(installed(scratch / name, runtimes="gvisor")) for name in "ab")
        release = Release(old)
        release.cli("up", "--detach")
        stack.callback(release.cli, "down", "--no-suspend")
        new.up()
        subjects = [Subject(stack, server, memory_mib) for server in (old, new)]
        for number in range(ROUNDS):
            for subject in reversed(subjects) if number % 2 else subjects:
                subject.measure(number)
    rows = [["Median, ms", "Release", "Checkout", "Ratio", "Target"]]
    for name in subjects[0].samples_ms:
        released, now = (statistics.median(subject.samples_ms[name]) for subject in subjects)
        rows.append([name, f"{released:.0f}", f"{now:.0f}", f"{now / released:.2f}", f"at most {TARGET}"])
    print_table(rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
