"""What a command inherits from the process that starts it, and what it can do to that process."""

import json

import pytest

from space import InvalidRequest
from tests.harness.guest import AGENT_PID
from tests.harness.terminal import until

STATE = """
import json, os, signal
def read(path): return open(path).read()
status = dict(line.split(":", 1) for line in read("/proc/self/status").splitlines())
print(json.dumps({
    "descriptors": [fd for fd in range(1024) if os.path.exists(f"/proc/self/fd/{fd}")],
    "ids": [*os.getresuid(), *os.getresgid()],
    "groups": sorted(set(os.getgroups())),
    "has capabilities": bool(int(status["CapPrm"], 16)),
    "leads a session": os.getsid(0) == os.getpid(),
    "is in the foreground": os.isatty(0) and os.tcgetpgrp(0) == os.getpid(),
    "shares a cgroup": read("/proc/self/cgroup") == read("/proc/1/cgroup"),
    "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "oom score": int(read("/proc/self/oom_score_adj")),
    "policy": os.sched_getscheduler(0),
}), file=open("/dev/stdout", "w"))
"""
PROBE = """
import os, sys
agent, launcher, gained = int(sys.argv[1]), os.getppid(), set()
def attempt(name, call, *arguments):
    try:
        call(*arguments)
        gained.add(name)
    except PermissionError:
        pass
attempt("the control", os.kill, os.getpid(), 0)
print("up", flush=True)
while not os.path.exists("/tmp/probed"):
    for task in os.listdir(f"/proc/{agent}/task"):
        attempt("signal", os.kill, int(task), 0)
    attempt("signal the launcher", os.kill, launcher, 0)  # As `kill -9 -1` would.
    for pid in (agent, launcher):
        attempt("read", lambda: open(f"/proc/{pid}/mem", "rb").close())
print(*gained)
"""


@pytest.mark.parametrize(
    ("user", "uid", "gid", "pty"),
    [("user", 1000, 1000, False), ("root:7", 0, 7, False), ("4321", 4321, 0, True), ("root", 0, 0, True)],
)
def test_a_command_starts_with_its_own_identity_and_nothing_of_its_parents(sandbox, user, uid, gid, pty):
    groups = sandbox.run(["id", "-G", user]).stdout.split() if user == "user" else [gid]
    assert json.loads(sandbox.run(["python3", "-S", "-c", STATE], user=user, pty=pty).check().stdout) == {
        "descriptors": [0, 1, 2],
        "ids": [uid] * 3 + [gid] * 3,
        "groups": sorted(map(int, groups)),
        "has capabilities": uid == 0,
        "leads a session": True,
        "is in the foreground": pty,
        "shares a cgroup": False,
        "blocked": [],
        "oom score": 0,
        "policy": 0,
    }


def test_no_command_forks_the_agent_once_there_is_a_launcher(sandbox):
    parents = {
        sandbox.run(["sh", "-c", "echo $PPID"], user=user, pty=pty).stdout.strip()
        for user in ("user", "nobody", "user")
        for pty in (False, True)
    }
    [launcher] = parents
    agent = sandbox.run(f"echo {AGENT_PID}").stdout.strip()
    assert launcher != agent
    assert sandbox.run("echo $PPID", pty=True).stdout.strip() in (agent, launcher)


def test_another_users_command_fails_and_ends_as_roots_does(sandbox):
    missing = sandbox.run(["no-such-program"], user="user", pty=True)
    assert (missing.exit_code, missing.stdout) == (127, "space: no-such-program: command not found\r\n")
    sandbox.run("install -m 700 /bin/true /tmp/roots").check()
    refused = sandbox.run(["/tmp/roots"], user="user")
    assert (refused.exit_code, refused.stderr) == (126, "space: /tmp/roots: Permission denied\n")
    with pytest.raises(InvalidRequest, match="cannot enter the directory '/root': Permission denied"):
        sandbox.run("true", user="user", cwd="/root")
    assert sandbox.run("yes | head -n 1", user="user").stderr == ""
    assert sandbox.run("kill -USR1 $$", user="user").exit_code == 138


def test_a_command_larger_than_a_socket_holds_reaches_its_launcher(sandbox):
    words = [letter * 30_000 for letter in "abcdé"]
    assert sandbox.run(["echo", *words], user="user").stdout.split() == words


def test_a_user_can_never_signal_or_read_the_agent_or_a_launcher(sandbox):
    agent = sandbox.run(f"echo {AGENT_PID}").stdout.strip()
    probe = sandbox.stream(["python3", "-S", "-c", PROBE, agent], user="user")
    until(probe, b"up\n")
    for _ in range(5):
        sandbox.run(["true"], user="user").check()
    sandbox.run("touch /tmp/probed")
    assert probe.wait().stdout == "the control\n"


def test_a_launcher_that_is_stopped_or_killed_costs_no_other_user_a_command(sandbox):
    victim, bystander = (sandbox.stream(["cat"], user=user, stdin=True) for user in ("user", "nobody"))
    for process in (victim, bystander):
        process.write("up\n")
        until(process, b"up\n")
    assert sandbox.run("echo $PPID", user="nobody").stdout != sandbox.run("echo $PPID", user="user").stdout
    launcher = sandbox.run("echo $PPID", user="user").stdout.strip()
    sandbox.run(f"kill -STOP {launcher}").check()
    assert sandbox.run("echo $PPID", user="user").stdout.strip() == launcher
    sandbox.run(f"kill -KILL {launcher}").check()
    assert victim.wait().exit_code == 137
    assert sandbox.run("echo next", user="user").stdout == "next\n"
    bystander.close_stdin()
    assert bystander.wait().exit_code == 0


def test_a_command_starts_when_the_others_have_all_the_tasks(virtual_machine):
    virtual_machine.run("echo 0 >/sys/fs/cgroup/workload/pids.max").check()
    limit = virtual_machine.run(["cat", "/sys/fs/cgroup/workload/pids.max"], user="user").stdout
    assert int(limit) > 0
