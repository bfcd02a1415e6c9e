import json
import os
import signal

import pytest

from tests.harness.waiting import eventually


def test_run_passes_on_streams_and_exit_code_and_leaves_nothing(server):
    before = server.client.list()
    done = server.cli("run", "--", "sh", "-c", r"printf 'a\377\0'; echo e >&2; exit 3", check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("a\udcff\0", "e\n", 3)
    assert server.client.list() == before


@pytest.mark.parametrize("separator", [["--"], []])
def test_options_after_the_program_are_the_programs(server, sandbox, separator):
    assert server.cli("exec", sandbox.id, *separator, "echo", "--help", "--", "-u").stdout == "--help -- -u\n"


@pytest.mark.parametrize("options_first", [True, False])
def test_execs_options_may_stand_on_either_side_of_the_sandbox(server, sandbox, options_first):
    options = ["-u", "user", "-w", "/tmp", "-e", "A=b=c", "-e", "MINE"]
    before = [*options, sandbox.id] if options_first else [sandbox.id, *options]
    done = server.cli("exec", *before, "--", "sh", "-c", "echo $USER $PWD $A $MINE", MINE="from outside")
    assert done.stdout == "user /tmp b=c from outside\n"


def test_a_string_runs_under_bash_only_on_request(server, sandbox):
    line = "[[ -d / ]] && echo a | tr a b"
    assert server.cli("exec", sandbox.id, "-c", line).stdout == "b\n"
    assert "add -c" in server.cli("exec", sandbox.id, line, check=False).stderr
    assert "put quotes around it" in server.cli("exec", sandbox.id, "-c", "echo", "a", check=False).stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--", "no-such-program"], 127, "command not found"),
        (["--timeout", "1", "--", "sleep", "30"], 124, "timed out"),
        (["--cwd", "/absent", "--", "true"], 125, "/absent"),
    ],
)
def test_failures_have_their_own_codes(server, arguments, code, words):
    done = server.cli("run", *arguments, check=False)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["--template", "absent", "--", "true"], 125, "there is no template absent"),
        (["--runtime", "ch", "--", "true"], 125, "cloud-hypervisor is not available"),
        (["--memory", "lots", "--", "true"], 2, "--memory"),
    ],
)
def test_refusals_have_their_own_codes(api, arguments, code, words):
    done = api.cli("run", *arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_and_the_sandbox_is_deleted(server, number):
    before = server.client.list()
    with server.spawn("run", "sh", "-c", "echo up; exec sleep 3600") as cli:
        assert cli.stdout.readline() == b"up\n"
        cli.send_signal(number)
        assert cli.wait() == 128 + number
    assert server.client.list() == before


def test_a_second_interrupt_kills_a_command_that_ignores_the_first(server, sandbox):
    script = "trap 'echo no' INT; echo up; while :; do sleep 0.1; done"
    with server.spawn("exec", sandbox.id, "sh", "-c", script) as cli:
        for line in (b"up\n", b"no\n"):
            assert cli.stdout.readline() == line
            cli.send_signal(signal.SIGINT)
        assert cli.wait() == 128 + signal.SIGKILL


def test_a_closed_pipe_ends_the_command_quietly(server, sandbox):
    with server.spawn("exec", sandbox.id, "yes") as cli:
        assert cli.stdout.readline() == b"y\n"
        cli.stdout.close()
        assert (cli.stderr.read(), cli.wait()) == (b"", 128 + signal.SIGPIPE)
    eventually(lambda: not sandbox.processes(), "yes to end")


@pytest.mark.parametrize("closed", [1, 2])
def test_output_to_a_closed_stream_is_dropped_and_never_sent_to_the_server(server, closed):
    command = ["run", "sh", "-c", "echo text; echo text >&2; exit 3"]
    with server.spawn(*command, preexec_fn=lambda: os.close(closed), text=True) as cli:
        assert (sorted(cli.communicate()), cli.returncode) == (["", "text\n"], 3)


def test_create_ls_exec_and_rm(server):
    name = "box \x1b[2J"
    made = server.cli("create", "--name", name, "--metadata", "team=a", "--env", "A=1").stdout.strip()
    assert server.cli("exec", name, "printenv", "A").stdout == "1\n"
    assert server.cli("ls", "-q", "--metadata", "team=a").stdout == f"{made}\n"
    [listed] = json.loads(server.cli("ls", "--json", "--metadata", "team=a").stdout)
    assert (listed["id"], listed["name"], listed["state"]) == (made, name, "running")
    assert r"box \x1b[2J" in server.cli("ls").stdout

    partly = server.cli("rm", "absent", made, check=False)
    assert (partly.returncode, partly.stderr) == (1, "space: no sandbox has the id or name 'absent'\n")
    assert server.cli("ls", "-q", "--metadata", "team=a").stdout == ""
    server.cli("rm", "--force", made)
