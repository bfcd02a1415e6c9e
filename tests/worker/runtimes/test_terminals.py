import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from space import InvalidRequest
from tests.harness.guest import AGENT_PID
from tests.harness.terminal import until
from tests.harness.waiting import eventually


def test_cat_ends_at_once_without_input_and_echoes_with_it(sandbox):
    assert sandbox.run(["cat"]).check().stdout == ""
    cat = sandbox.stream(["cat"], stdin=True)
    cat.write("one\n")
    assert until(cat, b"\n") == b"one\n"
    with sandbox.files.watch("/tmp"):  # A copy of the agent, which must not hold the pipe open.
        cat.close_stdin()
        assert cat.wait().exit_code == 0


def test_much_input_comes_back_whole_and_unread_input_holds_nothing_up(sandbox):
    data = os.urandom(5_000_000)
    assert sandbox.run(["cat"], input=data).stdout_bytes == data
    assert sandbox.run("exit 4", input=data).exit_code == 4
    with pytest.raises(InvalidRequest, match="no standard input"):
        sandbox.start("sleep 600").write("x")


def test_a_shell_on_a_terminal(sandbox):
    shell = sandbox.stream(["bash", "--norc"], pty=(100, 30), user="user", env={"PS1": "ready>"})
    until(shell, b"ready>")
    shell.write("stty size; tty; echo $TERM\n")
    assert b"30 100\r\n/dev/pts/" in until(shell, b"xterm-256color")
    shell.write("sh -c 'trap \"stty size; exit\" WINCH; echo wait$?; while sleep 0.1; do :; done'\n")
    until(shell, b"wait0")
    shell.resize(50, 10)
    until(shell, b"10 50")
    shell.write("sh -c 'echo asleep$?; exec sleep 1000'\n")
    until(shell, b"asleep0")
    shell.write("\x03")
    until(shell, b"ready>")
    shell.write("echo code $?; stty -opost; printf '\\377\\000\\n\\033x'; exit 3\n")
    result = shell.wait()
    assert b"code 130" in result.stdout_bytes
    assert b"\xff\x00\n\x1bx" in result.stdout_bytes
    assert (result.exit_code, result.stderr) == (3, "")


def test_a_terminal_loses_no_output_at_the_exit_and_takes_an_end_of_input(sandbox):
    assert sandbox.run("seq 20000", pty=True).stdout.split() == [str(number) for number in range(1, 20_001)]
    assert sandbox.run("wc -l", pty=True, input="a\nb\n").stdout.split()[-1] == "2"


def test_input_arrives_once_across_a_fork(create):
    sandbox, data = create(), os.urandom(2_000_000)
    script = "head -c 1 >first; touch begun; until [ -e go ]; do sleep 0.1; done; cat first - | sha256sum"
    with sandbox.files.watch(".") as watch, ThreadPoolExecutor() as threads:
        summing = threads.submit(sandbox.run, script, input=data)
        assert "/root/begun" in (event.path for event in watch)
        sandbox.fork()
        sandbox.files.write("go", "")
        assert summing.result().stdout[:64] == hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("stty raw -echo;", {"pty": True}),
        ("trap '' HUP; stty raw -echo; sleep 600 <&1 &", {"pty": True}),
        ("exec 3<&0; sleep 600 <&3 &", {"stdin": True}),
    ],
    ids=["terminal", "terminal that a child holds", "pipe that a child holds"],
)
def test_input_that_waits_ends_with_its_command(sandbox, script, options):
    # It reads one byte, so that it cannot end before the input has begun to arrive.
    process = sandbox.stream(f"{script} echo ready; head -c 1 >/dev/null; sleep 1", **options)
    until(process, b"ready")
    process.write(b"x" * 200_000)
    assert process.wait().exit_code == 0
    process.kill()
    listing = f"ls -l /proc/{AGENT_PID}/fd /proc/$PPID/fd"
    eventually(lambda: "/dev/p" not in sandbox.run(listing).stdout, "the terminal to close")
