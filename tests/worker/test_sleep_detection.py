"""The throttle's rules, with real processes in place of a guest's."""

import asyncio
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from space.worker.sandboxes import idle_throttle
from space.worker.sandboxes.idle_throttle import Crowd, IdleThrottle, RestlessRuntime, SleepDetector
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
    # The kernel shows a call and its arguments only once the process has left the processor. The first
    # argument tells a read of its input from a wait for a page or a lock, after which it runs again.
    call = Path(f"/proc/{process.pid}/syscall")
    eventually(lambda: call.read_text().split()[1:2] == ["0x0"], "a process that waits for input")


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


class Guest:
    """A throttle on a full host, with a clock that advances by a second at each look."""

    AGENT, PROCESS = 1, 2

    def __init__(self, monkeypatch):
        self.now_s, self.is_held, self.slack_ms = 0, False, 0.05
        self.used_ns = dict.fromkeys([self.AGENT, self.PROCESS], 0)
        self.is_awake, self._monkeypatch = asyncio.Event(), monkeypatch
        self.is_awake.set()
        runtime = RestlessRuntime(None, False, lambda: list(self.used_ns))
        self.throttle = IdleThrottle(lambda: runtime, Crowd(1, set(range(10))), self.is_awake)
        threads = SimpleNamespace(processor_ns=self.used_ns.get, share_memory=int.__eq__)
        monkeypatch.setattr(idle_throttle, "threads", threads)
        monkeypatch.setattr(idle_throttle, "time", SimpleNamespace(monotonic=lambda: self.now_s))
        monkeypatch.setattr(idle_throttle, "set_slack", lambda _, ns: setattr(self, "slack_ms", ns / MS))

    def run(self, script):
        """The script yields after each step, to let the throttle look once."""

        async def next_look():
            self.now_s += 1
            if next(script, "ended") == "ended":
                raise EOFError

        async def is_empty():
            self.used_ns[self.AGENT] += 1
            return False

        self._monkeypatch.setattr(idle_throttle, "_next_look", next_look)
        with suppress(EOFError):
            asyncio.run(self.throttle.watch(is_empty, lambda: self.is_held))

    def until_slack(self, slack_ms):
        while self.slack_ms != slack_ms:
            assert self.now_s < 100
            yield


@pytest.mark.parametrize("work", ["a call", "a process", "a save", "the watch's end"])
def test_work_ends_the_throttle_by_the_next_look(monkeypatch, work):
    guest = Guest(monkeypatch)

    def script():
        yield from guest.until_slack(1000)
        assert not guest.is_awake.is_set()
        if work == "a call":
            guest.throttle.release()
            assert guest.slack_ms == 0.05
        for _ in range(30 * (work != "the watch's end")):
            guest.is_held = work == "a save"
            guest.used_ns[guest.PROCESS] += work == "a process"
            if work == "a call":
                guest.throttle.release()
            yield
            assert guest.slack_ms == 0.05

    guest.run(script())
    assert guest.slack_ms == 0.05
    assert guest.is_awake.is_set()


def test_a_thread_that_misses_a_change_gets_it_later(monkeypatch):
    guest = Guest(monkeypatch)

    def script():
        for slack_ms in (0.05, 250, 1000):
            yield from guest.until_slack(slack_ms)
            guest.slack_ms = None
            yield from (None, None)
            assert guest.slack_ms == slack_ms

    guest.throttle.release_inherited()
    guest.run(script())
