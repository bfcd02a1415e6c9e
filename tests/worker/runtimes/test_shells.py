"""Persistent shells in a real guest. tests/guest/test_shells.py has the shell's own rules."""

import pytest

from space import FailedPrecondition, NotFound


def begun(process):
    next(iter(process))
    return process


def said(result):
    return result.exit_code, result.stdout, result.stderr


@pytest.mark.parametrize("user", ["root", "user"])
def test_a_shell_keeps_its_state_and_its_jobs_through_a_timeout(sandbox, user):
    with sandbox.open_shell(user=user, cwd="/tmp", env={"A": "a"}) as shell:
        job = shell.stream(
            "cd $(mktemp -d); mkfifo go; x=1; { read <go; echo late; exec sleep 999; } & echo $!"
        )
        pid = int(job.wait().stdout)
        assert shell.run("while :; do :; done", timeout=0.1).status == "timed_out"
        killed = begun(shell.stream("setsid sleep 998 & echo; sleep 997; x=2"))
        killed.kill()
        assert killed.wait().status == "signaled"
        assert [each.pid for each in sandbox.background_processes()] == [pid]

        result = shell.run(
            "echo >go; id -un >/dev/stdout; echo $A $x >/dev/stderr; cat; cat /dev/stdin", input=b"\xff"
        )
        assert (result.stdout_bytes, result.stderr) == (f"{user}\n".encode() + b"\xff", "a 1\n")
        shell.run(f"until grep -qs late /.space/background/{job.id}.log; do sleep 0.05; done").check()
        assert sandbox.processes() == []
    assert shell.info().end_reason == "it was closed"
    sandbox.kill_background(pid)


def test_a_shell_is_saved_and_copied_with_its_sandbox(create):
    parent = create()
    shell = parent.open_shell("work", user="user")
    shell.run("cd /etc; x=first; sleep 999 &")
    checkpoint = parent.checkpoint()
    parent.open_shell("later")
    reading = begun(shell.stream("echo; read x; echo $x", stdin=True))
    waiting = shell.spawn("echo then $x")

    [child] = parent.fork()
    parent.suspend()
    parent.wake()
    for sandbox, word in [(child, "child"), (parent, "parent")]:
        (process := sandbox.process(reading.id)).write(f"{word}\n")
        assert process.wait().stdout == f"\n{word}\n"
        assert sandbox.process(waiting.id).wait().stdout == f"then {word}\n"
    assert child.shell("work").run("echo $x $PWD").stdout == "child /etc\n"
    assert reading.wait().stdout == "parent\n"

    parent.rollback(checkpoint)
    assert shell.run("echo $x; kill $!").check().stdout == "first\n"
    with pytest.raises(NotFound, match="lost in a rollback"):
        parent.shell("later").run("true")


def test_strings_and_shells_use_the_best_shell_that_there_is(create):
    sandbox = create()
    sandbox.files.write("/root/.bashrc", "echo from .bashrc")
    for change, program in [
        ("true", "/bin/bash"),
        ("mv /bin/bash /usr/local/bin", "/usr/local/bin/bash"),
        ("rm /usr/local/bin/bash", "/bin/sh"),
        ("rm /bin/sh", "sh"),
    ]:
        sandbox.run(change.split()).check()
        assert sandbox.run("echo $0").stdout == f"{program}\n"
        shell = sandbox.open_shell(user="user")
        assert shell.info().is_bash == program.endswith("bash")
        assert said(shell.run("x=1; echo $0")) == (0, f"{program}\n", "")
        assert shell.run('echo "open').exit_code == 2
        slow = "$(echo >&2; sleep 999)"
        assigned = "y" if program.endswith("bash") else "x"  # Bash finishes the assignment, as documented.
        for endless in ["f() { while :; do :; done; }; echo; f", f"unset x {slow}", f"{assigned}={slow}"]:
            (process := begun(shell.stream(f"{endless}; x=2"))).kill()
            assert process.wait().exit_code == 137
        assert said(shell.run("set -eu")) == (0, "", "")
        assert said(shell.run("false; echo $x $unset")) == (0, "1\n", "")
        assert said(shell.run("exit 3; echo no")) == (3, "", "")
        assert shell.info().state == ("idle" if program.endswith("bash") else "ended")


def test_a_shell_outlives_a_memory_hog_and_says_if_it_was_one(create):
    shell = create(memory_mib=128).open_shell()
    assert shell.run("x=1; tail /dev/zero").reason == "out_of_memory"
    assert shell.run("echo $x").stdout == "1\n"
    assert shell.run("while :; do x=$x$x; done").reason == "out_of_memory"
    with pytest.raises(FailedPrecondition, match="ran out of memory"):
        shell.run("true")
