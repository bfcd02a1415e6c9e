"""Work inside a sandbox, beside the same in a container."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from space.bench.containers import OptionalEngine, Runsc
from space.bench.plan import Plan, Workload
from space.bench.report import Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import SETTLE_S, in_turns
from space.client import Client
from space.worker.runtimes.gvisor import Gvisor


@dataclass(frozen=True)
class _Script:
    title: str
    timed: str
    preparation: str
    """It is not timed. It also loads the programs, which a sandbox's snapshot may already have done."""

    @property
    def argv(self) -> list[str]:
        """The script times itself, so that starting the sandbox or the container does not count."""
        lines = [
            'cd "$(mktemp -d -p /root)"',
            self.preparation,
            "began=$EPOCHREALTIME",
            self.timed,
            "echo $began $EPOCHREALTIME",
        ]
        return ["bash", "-ec", "\n".join(lines)]


_SCRIPTS = {
    Workload.TESTS: _Script(
        "A Python test suite", "python3 -m unittest --quiet test.test_support >&2", "python3 -c pass"
    ),
    Workload.GIT: _Script(
        "`git add` of 3,000 files", "git add .", "git init -q; for n in {1..3000}; do echo $n >$n; done"
    ),
    Workload.PROGRAMS: _Script("Start 200 programs", "for _ in {1..200}; do /bin/true; done", "/bin/true"),
    Workload.COMPUTE: _Script(
        "A loop in Python", "python3 -c 'for _ in range(10_000_000): pass'", "python3 -c pass"
    ),
}


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    rows = []
    with testbed.podman() as podman:
        engines: list[OptionalEngine] = [podman]
        if isinstance(runtime := testbed.bare.runtime, Gvisor):
            directory = testbed.installation.runtime_dir / "runsc"
            engines.append(Runsc(runtime.binaries / "runsc", directory, testbed.root))
        problems = {engine: engine.problem() for engine in engines}
        for workload in plan.workloads:
            script, ours = _SCRIPTS[workload], Series()
            turns: list[tuple[Series, Callable[[list[str]], str]]] = [
                (ours, partial(_output_in_sandbox, testbed.client))
            ]
            for engine, problem in problems.items():
                key = f"work_{workload}_to_{engine.name}"
                rows.append(row := Row(key, script.title, ours, baseline_name=engine.name, note=problem))
                if not problem:
                    turns.append((row.baseline, engine.output_of))
            for series, output_of in in_turns(turns, plan.slow_samples):
                series.samples.append(_time_ms(script, output_of))
    return sorted(rows, key=lambda row: row.baseline_name != podman.name)


def _output_in_sandbox(client: Client, argv: list[str]) -> str:
    """In a new sandbox, whose caches are as cold as a new container's."""
    with client.create() as sandbox:
        return sandbox.run(argv).check().stdout


def _time_ms(script: _Script, output_of: Callable[[list[str]], str]) -> float:
    time.sleep(SETTLE_S)
    began, ended = map(float, output_of(script.argv).split())
    return (ended - began) * 1000
