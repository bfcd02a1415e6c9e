"""The small calls, made in many sandboxes at the same moment."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from space.bench.calls import SMALL_CALLS, write_small_file
from space.bench.plan import Plan
from space.bench.report import RUNC, Row, Series
from space.bench.testbed import Testbed
from space.bench.timing import SETTLE_S, in_turns, ms_since
from space.client import Client, Sandbox
from space.client.address import local_address

_CREATES_AT_ONCE = 4


async def measure(testbed: Testbed, plan: Plan) -> list[Row]:
    """runc runs before and after the sandboxes exist, since any that poll would slow it."""
    runc, rounds = Series(), max(plan.samples // 4, 1)
    rows = {
        call: Row(f"{call.key}_in_{plan.crowd}_at_once", call.title, baseline=runc, baseline_name=RUNC)
        for call in SMALL_CALLS
    }
    with ThreadPoolExecutor(plan.crowd) as threads:

        def measure_runc() -> None:
            for _ in range(max(rounds // 2, 1)):
                runc.samples += _at_once(threads, [testbed.runc.run] * plan.crowd)

        measure_runc()
        with ExitStack() as clients:
            sandboxes = _create(testbed, plan.crowd, clients)
            for call in in_turns(SMALL_CALLS, rounds):
                rows[call].space.samples += _at_once(
                    threads, [partial(call.make, each) for each in sandboxes]
                )
            list(threads.map(Sandbox.delete, sandboxes))
        measure_runc()
    return list(rows.values())


def _create(testbed: Testbed, count: int, clients: ExitStack) -> list[Sandbox]:
    """Each has a client of its own, as each agent would."""
    address = local_address(testbed.installation)

    def create(client: Client) -> Sandbox:
        write_small_file(sandbox := client.create())
        return sandbox

    opened = [clients.enter_context(Client(address.url, address.api_key)) for _ in range(count)]
    with ThreadPoolExecutor(_CREATES_AT_ONCE) as threads:
        return list(threads.map(create, opened))


def _at_once(threads: Executor, calls: Sequence[Callable[[], None]]) -> list[float]:
    """Times every call from the same moment, so that a wait for the client's own thread counts too."""
    time.sleep(SETTLE_S)
    started = time.perf_counter()

    def finish(call: Callable[[], None]) -> float:
        call()
        return ms_since(started)

    return list(threads.map(finish, calls))
