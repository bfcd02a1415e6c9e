import hashlib
import os
import signal

import pytest

from space import Conflict, InvalidRequest
from tests.harness.emulated_host import rounds
from tests.harness.waiting import eventually

LISTEN = "import socket, time; s = socket.create_server(('', {})); print('up', flush=True); time.sleep(3600)"
BIND = "import socket; socket.create_server(('', {}))"


def first_output(process):
    return next(iter(process)).data


def test_streams_and_exit_code(sandbox):
    result = sandbox.run("echo out; echo err >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code, result.status) == ("out\n", "err\n", 3, "exited")


def test_the_exit_never_overtakes_long_output(sandbox):
    expected = "".join(f"{number}\n" for number in range(1, 200_001))
    for _ in range(rounds(20)):
        assert sandbox.run(["seq", "200000"]).stdout == expected


def test_the_exit_never_overtakes_short_output(sandbox):
    assert {sandbox.run(["echo", "x"]).stdout for _ in range(rounds(200))} == {"x\n"}


def test_binary_output_arrives_unchanged(sandbox):
    result = sandbox.run("head -c 3000000 /dev/urandom | tee /tmp/random; sha256sum </tmp/random >&2")
    assert len(result.stdout_bytes) == 3_000_000
    assert hashlib.sha256(result.stdout_bytes).hexdigest() == result.stderr.split()[0]


def test_a_background_process_outlives_its_command(sandbox):
    pid = sandbox.run("sleep 3600 & echo $!").stdout.strip()
    assert sandbox.run(["cat", f"/proc/{pid}/cmdline"]).stdout == "sleep\x003600\x00"


def test_a_background_log_outlasts_a_start_from_the_disk(create):
    with create() as sandbox:
        process = sandbox.start("(until [ -e /go ]; do sleep 0.1; done; echo last words) &")
        process.wait()
        path = f"/.space/background/{process.id}.log"
        sandbox.run(f"touch /go; until [ -s {path} ]; do sleep 0.1; done", timeout=60).check()
        sandbox.suspend()
        sandbox.start_from_disk()
        assert sandbox.files.read_text(path) == "last words\n"


def test_what_a_background_process_prints_later_is_in_its_commands_log(sandbox):
    later = "until [ -e /tmp/write ]; do sleep 0.1; done; seq 50000; echo oops >&2"
    process = sandbox.start(f"echo early; ({later}) &", user="user")
    assert process.wait().stdout == "early\n"
    sandbox.run("touch /tmp/write")
    path, numbers = f"/.space/background/{process.id}.log", "".join(f"{n}\n" for n in range(1, 50_001))

    def log():
        return sandbox.run(["cat", path], user="user").stdout

    eventually(lambda: len(log()) == len(numbers + "oops\n"), "the background writer")
    assert sandbox.files.read_text(path).replace("oops\n", "") == numbers
    assert "Permission denied" in sandbox.run(["cat", path], user="nobody").stderr
    again = sandbox.process(process.id).wait()
    assert (again.stdout, again.stderr, again.truncated) == ("early\n", "", False)


def test_cat_sees_the_end_of_its_input(sandbox):
    result = sandbox.run(["cat"])
    assert (result.exit_code, result.stdout) == (0, "")


def test_a_timeout_ends_the_command(sandbox):
    result = sandbox.run("sleep 30; echo late", timeout=2)
    assert (result.status, result.exit_code, result.stdout) == ("timed_out", 137, "")


@pytest.mark.parametrize(("port", "escape"), [(8001, ""), (8002, "setsid")])
def test_killing_a_shell_frees_its_childs_port(sandbox, port, escape):
    process = sandbox.stream(f'{escape} python3 -c "{LISTEN.format(port)}" & wait')
    assert first_output(process).startswith(b"up")
    assert "Address already in use" in sandbox.run(["python3", "-c", BIND.format(port)]).stderr
    process.kill()
    assert sandbox.run(["python3", "-c", BIND.format(port)]).exit_code == 0
    assert process.wait().status == "signaled"


def test_timing_out_a_shell_frees_its_childs_port(sandbox):
    timeout = 2
    # Until the child had time to listen, however slow the guest is.
    while not (result := sandbox.run(f'python3 -c "{LISTEN.format(8003)}" & wait', timeout=timeout)).stdout:
        timeout *= 2
    assert result.status == "timed_out"
    assert sandbox.run(["python3", "-c", BIND.format(8003)]).exit_code == 0


def test_a_command_runs_on_with_no_reader(sandbox):
    started = sandbox.start(
        "echo early; touch /tmp/began; until [ -e /tmp/go ]; do sleep 0.1; done; echo late"
    )
    eventually(lambda: sandbox.run("test -e /tmp/began").exit_code == 0, "the command to begin")
    assert started.id in [process.id for process in sandbox.processes()]
    later = sandbox.process(started.id)
    assert first_output(later) == b"early\n"
    sandbox.run("touch /tmp/go")
    assert later.wait().stdout == "late\n"
    assert started.id not in [process.id for process in sandbox.processes()]


def test_output_that_nobody_reads_is_kept_whole_and_is_no_part_of_the_files(create):
    sandbox = create(memory_mib=128, disk_mib=1024)  # It keeps 5 MiB in memory.
    process = sandbox.start("touch /before; seq 1500000; echo done >&2")
    eventually(lambda: not sandbox.processes(), "its end")
    assert sandbox.run("find / /.space -xdev -maxdepth 2 -type f -newer /before -size +1M").stdout == ""
    [child] = sandbox.fork()
    for result in (process.wait(), child.process(process.id).wait()):
        assert result.stdout == "".join(f"{number}\n" for number in range(1, 1_500_001))
        assert (result.stderr, result.truncated) == ("done\n", False)


def test_a_signal_can_be_handled(sandbox):
    process = sandbox.stream("trap 'echo caught; exit 7' USR1; echo ready; while :; do sleep 0.1; done")
    assert first_output(process) == b"ready\n"
    process.signal(signal.SIGUSR1)
    result = process.wait()
    assert (result.stdout, result.exit_code) == ("caught\n", 7)
    with pytest.raises(Conflict, match="has exited"):
        process.signal(signal.SIGUSR1)


def test_a_closed_pipe_ends_its_writer_quietly(sandbox):
    result = sandbox.run("yes | head -n 1")
    assert (result.stdout, result.stderr) == ("y\n", "")


def test_a_memory_hog_costs_only_its_own_command(create):
    sandbox = create()
    bystander = sandbox.start(["sleep", "3600"])
    result = sandbox.run(["tail", "/dev/zero"])
    assert (result.exit_code, result.reason) == (137, "out_of_memory")
    assert sandbox.run("echo next").stdout == "next\n"
    assert [process.id for process in sandbox.processes()] == [bystander.id]


def test_spinning_every_vcpu_leaves_room_for_the_next_command(create):
    sandbox = create()
    spinning = sandbox.start("for i in 1 2 3 4; do while :; do :; done & done; wait")
    assert sandbox.run("echo beside").stdout == "beside\n"
    spinning.kill()
    assert sandbox.run("while :; do :; done", timeout=1).status == "timed_out"
    assert sandbox.run("echo next").stdout == "next\n"


@pytest.mark.parametrize(
    ("argv", "code", "words"),
    [
        (["no-such-program"], 127, "no-such-program: command not found"),
        (["/no/such/program"], 127, "No such file or directory"),
        (["/etc/passwd"], 126, "Permission denied"),
    ],
)
def test_a_program_that_cannot_run_says_why(sandbox, argv, code, words):
    result = sandbox.run(argv)
    assert result.exit_code == code
    assert words in result.stderr


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"cwd": "/no/such/directory"}, "cwd"),
        ({"cwd": "/etc/passwd"}, "cwd"),
        ({"cwd": "/root", "user": "user"}, "cwd"),
        ({"user": "nobody-at-all"}, "user"),
    ],
)
def test_a_bad_directory_or_user_is_refused_by_name(sandbox, options, field):
    with pytest.raises(InvalidRequest) as refused:
        sandbox.run("true", **options)
    assert refused.value.details["field"] == field


def test_users_and_directories(sandbox):
    assert sandbox.run("id -un; pwd").stdout == "root\n/root\n"
    assert sandbox.run("id -un; pwd; echo $HOME", user="user").stdout == "user\n/home/user\n/home/user\n"
    assert sandbox.run("pwd", cwd="/tmp").stdout == "/tmp\n"
    assert sandbox.run("echo x >/dev/stdout", user="user").stdout == "x\n"
    assert "Permission denied" in sandbox.run("touch /etc/mine", user="user").stderr


def test_sudo_needs_no_password(sandbox):
    result = sandbox.run("echo in | sudo sh -c 'id -u; cat; exit 4'", user="user")
    assert (result.stdout, result.stderr, result.exit_code) == ("0\nin\n", "", 4)
    assert sandbox.run("sudo -H printenv SUDO_USER SUDO_UID", user="user").stdout == "user\n1000\n"
    assert sandbox.run("sudo -u user sudo id -u", cwd="/root").stdout == "0\n"
    refused = sandbox.run("sudo -n id -u", user="nobody")
    assert (refused.exit_code, refused.stderr[:5]) == (1, "sudo:")


def test_sudo_grants_no_more_than_sudoers_does(create):
    sandbox = create()
    for rule in ("user ALL=(ALL) ALL", "user ALL=(ALL) NOPASSWD: /usr/bin/true"):
        sandbox.run(f"echo '{rule}' >/etc/sudoers.d/user").check()
        result = sandbox.run("sudo -n id -u", user="user")
        assert (result.exit_code, result.stdout) == (1, "")


def test_what_sudo_starts_gets_signals_and_dies_with_its_command(sandbox):
    script = "trap 'exit 7' TERM; echo up; while :; do sleep 0.1; done"
    signalled, killed = (sandbox.stream(["sudo", "sh", "-c", script], user="user") for _ in range(2))
    assert first_output(signalled) == first_output(killed) == b"up\n"
    signalled.signal(signal.SIGTERM)
    assert signalled.wait().exit_code == 7
    killed.kill()
    assert sandbox.run(["pgrep", "-f", "exit 7"]).stdout == ""


def test_a_command_may_read_its_own_output(sandbox):
    result = sandbox.run("timeout 2 cat /proc/$$/fd/1 >&2 & for i in $(seq 3000); do echo $i; done; wait")
    assert (result.exit_code, result.status) == (0, "exited")


def test_arguments_and_variables_stay_text(sandbox):
    text = "$(touch /tmp/ran) 'a' \"b\" \\ \n é 猫 *"
    assert sandbox.run(["printf", "%s", text]).stdout == text
    assert sandbox.run(["printenv", "TEXT"], env={"TEXT": text}).stdout == text + "\n"


def test_the_template_has_its_tools(sandbox):
    tools = "bash ls ps ip curl git python3 python pip adduser less patch unzip xz wget jq rg make ssh rsync"
    assert (
        sandbox.run(f"for tool in {tools}; do command -v $tool || echo missing $tool >&2; done").stderr == ""
    )
    assert (
        sandbox.run("python -c 'print(6*7)'; test -s /etc/ssl/certs/ca-certificates.crt").check().stdout
        == "42\n"
    )
    assert sandbox.run("uname -r").stdout.strip() != os.uname().release
