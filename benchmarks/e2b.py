"""One command through E2B's Python SDKs and through ours, taking turns in one sandbox."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from space import Sandbox
from space.cli.output import print_table
from tests.harness import e2b
from tests.harness.server import installed

SAMPLES = 100
TARGET = 1.5

_CLIENT = """
import sys, time, e2b
sandbox = e2b.Sandbox.connect(sys.argv[1])
for _ in sys.stdin:
    began = time.perf_counter()
    assert sandbox.commands.run("echo hi").stdout == "hi\\n"
    print(time.perf_counter() - began, flush=True)
"""


def theirs(stack: ExitStack, sdk: str, sandbox: Sandbox, env: dict[str, str]) -> Callable[[], float]:
    argv = [e2b.python_of(sdk), "-P", "-c", _CLIENT, sandbox.id]
    client = stack.enter_context(
        subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    )

    def once() -> float:
        client.stdin.write("\n")
        return float(client.stdout.readline())

    return once


def ours(sandbox: Sandbox, command: str | list[str]) -> Callable[[], float]:
    def once() -> float:
        began = time.perf_counter()
        assert sandbox.run(command, user="user").stdout == "hi\n"
        return time.perf_counter() - began

    return once


def main(runtime: str = "gvisor") -> int:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(installed(scratch / "data", runtimes=runtime))
        server.up()
        sandbox, env = stack.enter_context(server.client.create()), e2b.environment(server)
        routes = {
            "Space, the same login shell": ours(sandbox, ["/bin/bash", "-l", "-c", "echo hi"]),
            "Space, its own plain shell": ours(sandbox, ["/bin/sh", "-c", "echo hi"]),
            "E2B, old": theirs(stack, "old", sandbox, env),
            "E2B, new": theirs(stack, "new", sandbox, env),
        }
        rounds = [[once() for once in routes.values()] for _ in range(SAMPLES + 5)][5:]
    medians = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    print_table(
        [
            ("SDK", "p50, ms", "To the same", "To the plain"),
            *(
                (name, f"{median * 1000:.1f}", f"{median / medians[0]:.2f}", f"{median / medians[1]:.2f}")
                for name, median in zip(routes, medians, strict=True)
            ),
        ]
    )
    return max(medians[2:]) > TARGET * medians[0]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
