"""The throttle's rules, with real processes in place of a guest's."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from space.worker.sandboxes.idle_throttle import Crowd, SleepDetector
from tests.harness.waiting import eventually

MS = 1_000_000


@pytest.mark.parametrize(
    ("occupied", "polling", "asleep_s", "polls", "slack_ms"),
    [
        (16, 16, 3600, True, 0.05),
        (17, 17, 0, True, 10),
        (17, 17, 0, False, 0.05),
        (400, 16, 5, True, 0.05),
        (17, 0, 6, False, 250),
        (64, 0, 3600, True, 250),
        (65, 0, 19, True, 250),
        (65, 0, 20, True, 1000),
    ],
)
def test_timers_are_late_only_on_a_crowded_host(occupied, polling, asleep_s, polls, slack_ms):
    crowd = Crowd(16, set(range(occupied)), set(range(polling)))
    assert crowd.slack_ns(asleep_s, polls=polls) == slack_ms * MS


def test_a_sleep_is_at_most_a_twentieth_too_long():
    crowd = Crowd(1, set(range(1000)), set())
    assert all(crowd.slack_ns(asleep_s, polls=True) <= asleep_s * 50 * MS for asleep_s in range(1, 100))


def wake(process):
    process.stdin.write(b"x")
    assert process.stdout.read(1) == b"x"
    # The kernel names the call that a process waits in only once it has left the processor.
    call = Path(f"/proc/{process.pid}/syscall")
    eventually(lambda: not call.read_text().startswith("running"), "a blocked process")


@pytest.fixture
def sleepers():
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        processes = [stack.enter_context(subprocess.Popen(["cat"], **pipes)) for _ in range(2)]
        for process in processes:
            wake(process)
        yield processes


def test_the_agent_may_run_and_any_other_process_ends_the_sleep(sleepers):
    other, agent = sleepers
    detector = SleepDetector([other.pid, agent.pid])
    for _ in range(2):
        wake(agent)
        assert not detector.has_woken()
    wake(other)
    assert detector.has_woken()
    assert detector.has_woken()


def test_a_process_that_ends_has_woken(sleepers):
    other, agent = sleepers
    detector = SleepDetector([other.pid, agent.pid])
    wake(agent)
    assert not detector.has_woken()
    other.kill()
    other.wait()
    assert detector.has_woken()
