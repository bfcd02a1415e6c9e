"""The small calls that an agent makes thousands of, and a command's output."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from space.bench.baselines import run_in
from space.bench.plan import Plan
from space.bench.report import RUNC, Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import SHORT_SETTLE_S, in_turns, timed
from space.client import Sandbox
from space.model.errors import HostError
from space.model.limits import MIB

_ROUNDS_PER_SAMPLE = 5
_CONTENT = os.urandom(1024)
_OUTPUT_MIB = 64
_OUTPUT = ["dd", "if=/dev/zero", "bs=1M", f"count={_OUTPUT_MIB}", "status=none"]


@dataclass(frozen=True)
class SmallCall:
    key: str
    title: str
    make: Callable[[Sandbox], None]
    max_of_runc: float


def _echo(sandbox: Sandbox, user: str) -> None:
    if sandbox.run(["sh", "-c", "echo hi"], user=user).check().stdout != "hi\n":
        raise HostError("echo printed something else")


def write_small_file(sandbox: Sandbox) -> None:
    sandbox.files.write("small", _CONTENT)


def _read_small_file(sandbox: Sandbox) -> None:
    if sandbox.files.read("small") != _CONTENT:
        raise HostError("a file came back with other content")


SMALL_CALLS = (
    SmallCall("echo_as_root", "`sh -c 'echo hi'` as root", partial(_echo, user="root"), 0.4),
    SmallCall("echo_as_user", "`sh -c 'echo hi'` as another user", partial(_echo, user="user"), 0.4),
    SmallCall("write_1_KiB", "Write a 1 KiB file", write_small_file, 0.15),
    SmallCall("read_1_KiB", "Read a 1 KiB file", _read_small_file, 0.15),
)


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    rounds = _ROUNDS_PER_SAMPLE * plan.samples
    # Apart, since an idle bare machine may poll, which would slow runc.
    return [*_beside_runc(testbed, rounds), await _round_trip(testbed, rounds)]


def _beside_runc(testbed: Testbed, rounds: int) -> list[Row]:
    runc, rows = Series(), []
    turns: list[tuple[Series, Callable[[], None]]] = [(runc, testbed.runc.run)]
    with testbed.client.create() as sandbox:
        write_small_file(sandbox)
        for call in SMALL_CALLS:
            row = Row(call.key, call.title, baseline=runc, baseline_name=RUNC, max_ratio=call.max_of_runc)
            rows.append(row)
            turns.append((row.space, partial(call.make, sandbox)))
        for series, make in in_turns(turns, rounds):
            with timed(series, SHORT_SETTLE_S):
                make()
    return rows


async def _round_trip(testbed: Testbed, rounds: int) -> Row:
    row = Row("command_round_trip", "Command round trip", baseline_name="the agent alone", max_ratio=1.2)
    async with testbed.sandbox_and_bare_agent() as (sandbox, agent):
        for _ in range(rounds):
            with timed(row.space, SHORT_SETTLE_S):
                sandbox.run(["true"]).check()
            with timed(row.baseline, SHORT_SETTLE_S):
                await run_in(agent, ["true"])
    return row


async def measure_output(testbed: Testbed, plan: Plan) -> list[Row]:
    row = Row(
        "output_to_the_agents", "Output through the SDK", baseline_name="the agent alone", min_ratio=0.8
    )
    async with testbed.sandbox_and_bare_agent() as (sandbox, agent):
        for _ in range(2 * plan.slow_samples):
            with timed(row.space):
                ours = sum(len(output.data) for output in sandbox.stream(_OUTPUT))
            with timed(row.baseline):
                direct = await run_in(agent, _OUTPUT)
            if not ours == direct == _OUTPUT_MIB * MIB:
                raise HostError(f"{ours} and {direct} bytes came, not {_OUTPUT_MIB * MIB}")
    return [row.as_rate(_OUTPUT_MIB)]
