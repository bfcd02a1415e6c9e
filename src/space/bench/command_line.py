"""`space exec` and `space run`, beside podman's."""

import os
import sys
import sysconfig
from contextlib import nullcontext
from pathlib import Path

import space
from space.bench.containers import call
from space.bench.plan import Plan
from space.bench.report import Row
from space.bench.testbed import Testbed
from space.bench.timing import timed

# The first four would choose another server. With the last, every start would compile the source.
_DROPPED_VARIABLES = (
    "SPACE_API_URL",
    "SPACE_API_KEY",
    "SPACE_API_TOKEN",
    "SPACE_CONTEXT",
    "PYTHONDONTWRITEBYTECODE",
)


def launcher() -> list[str]:
    """Returns what this installation's users run: a checkout's `bin/space`, or the package's script."""
    checkout = Path(space.__file__).parents[2]
    is_checkout = Path(sys.prefix).resolve() == (checkout / ".venv").resolve()
    script = checkout / "bin/space" if is_checkout else Path(sysconfig.get_path("scripts"), "space")
    return [str(script)] if script.is_file() else [sys.executable, "-P", "-m", "space"]


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    execute = Row("space_exec_true", "`space exec`", baseline_name="podman exec", max_ratio=1)
    run = Row("space_run_true", "`space run`", baseline_name="podman run --rm", max_ratio=1)
    env = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    env["SPACE_DATA_DIR"] = str(testbed.installation.data_dir)
    program, rounds = launcher(), max(plan.samples // 2, 1)
    with testbed.podman() as podman:
        execute.note = run.note = podman.problem()
        with testbed.client.create() as sandbox, nullcontext() if run.note else podman.running() as theirs:
            ours = [*program, "exec", sandbox.id, "--", "true"]
            call(ours, env)  # As podman has, it runs once before it is timed.
            for _ in range(rounds):
                if theirs:
                    with timed(execute.baseline):
                        call([*theirs, "true"], podman.env)
                with timed(execute.space):
                    call(ours, env)
        for _ in range(rounds):
            await testbed.keep_pool(1)
            # Always first, or it would share the cores with the pool's refill.
            if not run.note:
                with timed(run.baseline):
                    call(podman.run_argv(["true"]), podman.env)
            with timed(run.space):
                call([*program, "run", "--", "true"], env)
    return [execute, run]
