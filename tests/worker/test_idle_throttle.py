"""gVisor's kernel polls, so the worker throttles it whenever nothing in the guest could notice."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from space.linux import hardware
from space.rpc.agent import pool
from space.worker.sandboxes import idle_throttle
from tests.harness import host
from tests.harness.waiting import eventually

NORMAL, THROTTLED = {idle_throttle.NORMAL_SLACK_NS}, {idle_throttle.MAX_SLACK_NS}


def kernel_in(cgroup):
    for pid in cgroup.pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"runsc-sandbox"):
                return pid
    return None


def slacks(pid):
    found = set()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            found.add(int(Path(f"/proc/{thread.name}/timerslack_ns").read_text()))
    return found


def set_slack(pid, slack_ns):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            Path(f"/proc/{thread.name}/timerslack_ns").write_text(str(slack_ns))


def wait_throttled(pid):
    eventually(lambda: slacks(pid) == THROTTLED, "the throttle")


def wait_released(pid):
    """A thread that was just starting follows a second later."""
    eventually(lambda: slacks(pid) == NORMAL, "the throttle's end")


@pytest.mark.exhaustive
def test_it_is_frozen_in_the_pool_and_throttled_only_while_idle_or_paused(own_server):
    own_server.configure(pool_size=1)
    own_server.up()
    own_server.wait_pools_full()
    [pooled] = own_server.cgroup.children()
    kernel = kernel_in(pooled)
    eventually(lambda: host.status(kernel)["State"][0] == "T", "a stopped kernel")

    sandbox = own_server.client.create()
    assert kernel_in(own_server.machine(sandbox)[1]) == kernel
    wait_throttled(kernel)
    sandbox.run("setsid sleep 600 >/dev/null 2>&1 &").check()
    time.sleep(pool.KEPT_S + 5)  # It would be throttled again by now, but for that process.
    wait_released(kernel)

    set_slack(kernel, *THROTTLED)  # As a worker that died may have left it.
    own_server.kill("worker")
    wait_released(kernel)

    sandbox.pause()
    wait_throttled(kernel)
    set_slack(kernel, *NORMAL)  # So that only the next worker can have throttled it.
    own_server.kill("worker")
    wait_throttled(kernel)
    sandbox.wake()
    wait_released(kernel)


@pytest.mark.exhaustive
def test_on_a_crowded_host_it_is_throttled_until_a_sleeping_process_wakes(own_server):
    own_server.configure(pool_size=0)
    own_server.up()

    def create(_):
        sandbox = own_server.client.create()
        sandbox.run("setsid sleep 3600 >/dev/null 2>&1 &").check()
        return sandbox

    with ThreadPoolExecutor(2) as threads:
        sandbox, *_ = threads.map(create, range(idle_throttle.GUESTS_PER_CORE * hardware.cores() + 1))
    kernel = kernel_in(own_server.machine(sandbox)[1])
    # Nothing calls the sandbox when this wakes, and it then takes almost no processor time.
    ticker = "import time; time.sleep(25)\nwhile True: time.sleep(0.5)"
    sandbox.run(["sh", "-c", 'setsid python3 -c "$0" >/dev/null 2>&1 &', ticker]).check()
    eventually(lambda: slacks(kernel) == {idle_throttle.ASLEEP_SLACK_NS}, "the throttle")
    wait_released(kernel)
    time.sleep(10)
    assert slacks(kernel) == NORMAL
