import hashlib

import e2b
import httpcore
import pytest
from e2b import PtySize

from sdk import (
    IS_ASYNC,
    IS_NEW,
    Output,
    Sandbox,
    async_only,
    eventually,
    new_only,
    pids,
    sh,
    stream_input,
    with_short_timeout,
)

NO_PID = 999_999


def terminal(sandbox, **options):
    return Output(sandbox.pty.create, "on_data", PtySize(rows=24, cols=80), **options)


def is_alive(sandbox, pid):
    return sh(sandbox, f"ps -o stat= -p {pid} || true")[:1] not in ("", "Z")


def test_a_result_keeps_the_streams_apart(sandbox):
    out, err = [], []
    command = "echo 1; echo 2 >&2; echo 3; printf 4 >&2"
    result = sandbox.commands.run(command, on_stdout=out.append, on_stderr=err.append)
    assert (result.stdout, result.stderr, result.exit_code) == ("1\n3\n", "2\n4", 0)
    assert not result.error
    assert ("".join(out), "".join(err)) == ("1\n3\n", "2\n4")


def test_the_login_shell_is_silent(sandbox):
    result = sandbox.commands.run("shopt -q login_shell")
    assert (result.stdout, result.stderr) == ("", "")


def test_a_failure_raises_with_its_output(sandbox):
    with pytest.raises(e2b.CommandExitException) as raised:
        sandbox.commands.run("echo out; echo err >&2; exit 3")
    assert (raised.value.exit_code, raised.value.stdout, raised.value.stderr) == (3, "out\n", "err\n")
    assert "3" in raised.value.error


def test_an_unknown_program_exits_with_127(sandbox):
    with pytest.raises(e2b.CommandExitException, match="not found") as raised:
        sandbox.commands.run("no-such-program")
    assert raised.value.exit_code == 127


def test_long_output_is_whole_and_in_order(sandbox):
    assert sh(sandbox, "seq 400000") == "\n".join(map(str, range(1, 400_001)))


def test_a_character_split_between_writes_stays_whole(sandbox):
    command = r"for fd in 1 2; do printf 'a\xf0\x9f' >&$fd; sleep 0.2; printf '\x9a\x80b' >&$fd; done"
    result = sandbox.commands.run(command)
    assert (result.stdout, result.stderr) == ("a🚀b", "a🚀b")
    assert sh(sandbox, "python3 -c \"print('€' * 200000)\"") == "€" * 200_000


def test_bytes_that_are_no_text_are_replaced(sandbox):
    assert sh(sandbox, r"printf 'a\xffb\xe2\x82'") == "a\ufffdb\ufffd"


def test_users(sandbox):
    who = "echo $(id -un) $USER $HOME $PWD"
    assert sh(sandbox, who) == "user user /home/user /home/user"
    assert sh(sandbox, who, user="root") == "root root /root /root"
    assert sh(sandbox, "sudo id -un") == "root"
    with pytest.raises(e2b.CommandExitException, match="Permission denied"):
        sandbox.commands.run("cat /etc/shadow")
    with pytest.raises(e2b.AuthenticationException, match="stranger"):
        sandbox.commands.run("true", user="stranger")


def test_a_commands_variables_override_the_sandboxs_for_that_command(sandbox):
    show = 'echo "$FROM_SANDBOX|$SHADOWED|$OWN"'
    assert sh(sandbox, show, envs={"SHADOWED": "call", "OWN": "é '$x\n="}) == "sandbox|call|é '$x\n="
    assert sh(sandbox, show) == sh(sandbox, show, user="root") == "sandbox|sandbox|"


def test_the_working_directory(sandbox, folder):
    relative = folder.removeprefix("/home/user/")
    assert [sh(sandbox, "pwd", cwd=cwd) for cwd in (folder, relative, f"~/{relative}")] == [folder] * 3
    with pytest.raises(e2b.InvalidArgumentException, match="/no/such"):
        sandbox.commands.run("true", cwd="/no/such")


def test_a_background_command_is_listed_until_it_is_killed(sandbox):
    handle = sandbox.commands.run("sleep 600", background=True, envs={"OWN": "x"}, cwd="/tmp")
    [listed] = [process for process in sandbox.commands.list() if process.pid == handle.pid]
    assert (listed.cmd, listed.args) == ("/bin/bash", ["-l", "-c", "sleep 600"])
    assert (listed.envs, listed.cwd) == ({"OWN": "x"}, "/tmp")

    assert handle.kill() is True
    with pytest.raises(e2b.CommandExitException):
        handle.wait()
    assert handle.pid not in pids(sandbox)
    assert sandbox.commands.kill(handle.pid) is False


def test_a_pid_is_the_guests(sandbox):
    handle = sandbox.commands.run("echo $$", background=True)
    assert int(handle.wait().stdout) == handle.pid


def test_an_unknown_pid_is_not_found(sandbox):
    assert sandbox.commands.kill(NO_PID) is sandbox.pty.kill(NO_PID) is False
    calls = [
        lambda: sandbox.commands.connect(NO_PID),
        lambda: sandbox.commands.send_stdin(NO_PID, "x"),
        lambda: sandbox.pty.send_stdin(NO_PID, b"x"),
        lambda: Output(sandbox.pty.connect, "on_data", NO_PID),
    ]
    if IS_NEW:
        calls += [
            # The old SDK lets its transport's error through here.
            lambda: sandbox.pty.resize(NO_PID, PtySize(rows=1, cols=1)),
            lambda: sandbox.commands.close_stdin(NO_PID),
            lambda: stream_input(sandbox.commands, NO_PID, ["x"]),
        ]
    for call in calls:
        with pytest.raises(e2b.NotFoundException):
            call()


def test_a_command_outlives_its_client_and_has_many_listeners(sandbox):
    command = "echo early; read line; echo got $line; exit 4"
    first = Output(sandbox.commands.run, "on_stdout", command, background=True, stdin=True)
    first.wait_for("early")
    first.handle.disconnect()

    other = Sandbox.connect(sandbox.sandbox_id)
    listeners = [other.commands.connect(first.pid), sandbox.commands.connect(first.pid)]
    other.commands.send_stdin(first.pid, "é\n")
    for listener in listeners:
        with pytest.raises(e2b.CommandExitException) as raised:
            listener.wait()
        assert (listener.pid, raised.value.exit_code, raised.value.stdout) == (first.pid, 4, "got é\n")


def test_a_command_ends_though_its_child_goes_on(sandbox):
    child = sh(sandbox, "nohup sleep 600 >/dev/null 2>&1 & echo $!")
    assert is_alive(sandbox, child)


def test_a_timeout_kills_the_command(sandbox):
    handle = with_short_timeout(
        lambda timeout: sandbox.commands.run("sleep 600", background=True, timeout=timeout)
    )
    eventually(lambda: not is_alive(sandbox, handle.pid), "the command to be killed")
    with pytest.raises(e2b.TimeoutException):
        handle.wait()
    assert handle.pid not in pids(sandbox)


def test_a_listeners_timeout_does_not(sandbox):
    handle = sandbox.commands.run("sleep 600", background=True, timeout=0)

    def times_out():
        # The old SDK raises its transport's error if the server says so only 50 ms late, as a busy one can.
        with pytest.raises((e2b.TimeoutException, httpcore.ReadTimeout)) as raised:
            sandbox.commands.connect(handle.pid, timeout=0.5).wait()
        return raised.errisinstance(e2b.TimeoutException)

    assert any(times_out() for _ in range(60))
    assert is_alive(sandbox, handle.pid)
    assert sandbox.commands.kill(handle.pid) is True


def test_input_is_closed_unless_it_is_asked_for(sandbox):
    handle = sandbox.commands.run("cat; echo drained; sleep 600", background=True)
    with pytest.raises(e2b.SandboxException, match=r"(?i)stdin|input"):
        sandbox.commands.send_stdin(handle.pid, "x")
    handle.kill()
    assert sh(sandbox, "cat; echo drained") == "drained"


def test_input_arrives_in_order(sandbox):
    handle = sandbox.commands.run("head -n 2", background=True, stdin=True)
    for part in ("one", "", " é\n", "two\n"):
        sandbox.commands.send_stdin(handle.pid, part)
    assert handle.wait().stdout == "one é\ntwo\n"


@new_only
def test_input_takes_bytes_and_streams_and_is_closed(sandbox):
    parts = [bytes([n]) * 50_000 for n in range(220, 256)]
    handle = sandbox.commands.run("sha256sum", background=True, stdin=True)
    handle.send_stdin(b"\0\xff")
    stream_input(sandbox.commands, handle.pid, parts)
    stream_input(sandbox.commands, handle.pid, ["é"])
    handle.close_stdin()
    assert handle.wait().stdout[:64] == hashlib.sha256(b"\0\xff" + b"".join(parts) + "é".encode()).hexdigest()


@new_only
def test_another_shell_and_output_that_is_not_kept(sandbox):
    seen = []
    options = {"shell": ["python3", "-c"], "retain_output": False, "on_stdout": seen.append}
    assert sandbox.commands.run("print(6 * 7)", **options).stdout is None
    assert "".join(seen) == "42\n"
    with pytest.raises(e2b.SandboxException, match="/no/shell"):
        sandbox.commands.run("true", shell=["/no/shell"])


@async_only
def test_a_handle_shows_its_progress(sandbox):
    handle = sandbox.commands.run("echo out; echo err >&2; read", background=True, stdin=True)
    eventually(lambda: (handle.stdout, handle.stderr) == ("out\n", "err\n"), "the output")
    assert handle.exit_code is None
    sandbox.commands.send_stdin(handle.pid, "\n")
    handle.wait()
    assert handle.exit_code == 0


def test_a_terminal_has_its_size_user_and_variables(sandbox):
    shell = terminal(sandbox, user="root", cwd="/tmp", envs={"OWN": "é"})
    sandbox.pty.send_stdin(shell.pid, b'echo "<$(stty size) $(id -un) $PWD $TERM $OWN $FROM_SANDBOX>"\n')
    shell.wait_for("<24 80 root /tmp xterm-256color é sandbox>\r\n")

    sandbox.pty.resize(shell.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(shell.pid, b'echo "<$(stty size)>"\n')
    shell.wait_for("<50 132>")

    sandbox.pty.send_stdin(shell.pid, b"exit 5\n")
    with pytest.raises(e2b.CommandExitException) as raised:
        shell.handle.wait()
    assert (raised.value.exit_code, raised.value.stdout) == (5, "")


def test_ctrl_c_stops_the_job_and_not_the_shell(sandbox):
    shell = terminal(sandbox)
    sandbox.pty.send_stdin(shell.pid, b"sh -c 'echo $((6 * 7))nd; exec sleep 600'\n")
    shell.wait_for("42nd")
    sandbox.pty.send_stdin(shell.pid, b"\x03")
    eventually(lambda: not sh(sandbox, f"pgrep -P {shell.pid} || true"), "the job to end")
    sandbox.pty.send_stdin(shell.pid, b'echo "<$? $(id -un)>"; exit\n')
    shell.wait_for("<130 user>")
    assert shell.handle.wait().exit_code == 0


def test_a_terminal_is_reconnected_and_killed(sandbox):
    first = terminal(sandbox)
    sandbox.pty.send_stdin(first.pid, b"kept=$((6 * 7)); echo set$kept\n")
    first.wait_for("set42")
    first.handle.disconnect()
    assert first.pid in pids(sandbox)

    second = Output(Sandbox.connect(sandbox.sandbox_id).pty.connect, "on_data", first.pid)
    sandbox.pty.send_stdin(first.pid, b"echo still$kept\n")
    second.wait_for("still42")
    assert sandbox.pty.kill(first.pid) is True
    with pytest.raises(e2b.CommandExitException):
        second.handle.wait()
    assert first.pid not in pids(sandbox)


@new_only
def test_a_terminal_takes_a_stream(sandbox):
    shell = terminal(sandbox)
    stream_input(sandbox.pty, shell.pid, ["echo $((6 ", b"* 7))nd", "; exit\n"])
    shell.wait_for("42nd")
    assert shell.handle.wait().exit_code == 0


@pytest.mark.skipif(IS_ASYNC, reason="an async handle takes its callbacks when it is made")
def test_wait_calls_back(sandbox):
    out, err = [], []
    handle = sandbox.commands.run("echo out; echo err >&2", background=True)
    handle.wait(on_stdout=out.append, on_stderr=err.append)
    assert ("".join(out), "".join(err)) == ("out\n", "err\n")
