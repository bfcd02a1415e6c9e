"""The agent's persistent shells, on this host's bash and dash."""

import asyncio
import functools
import inspect
import os
import random
import signal

import pytest

from space.guest.protocol import CallError
from space.guest.shells import call, registry, shell
from tests.harness.host_shells import Outcome, host_shells, outcome
from tests.harness.waiting import WAIT_TIMEOUT_S, until

KILLED = 128 + signal.SIGKILL
bash_only = pytest.mark.parametrize("program", ["/bin/bash"])
each_shell = pytest.mark.parametrize("program", ["/bin/bash", "/bin/dash"])


def with_shell(test):
    """Runs a coroutine that takes `host`, on which the shell `main` is open."""

    @functools.wraps(test)
    def run(program, tmp_path, monkeypatch):
        monkeypatch.setattr(shell, "BASH", program)

        async def check():
            async with host_shells(tmp_path, WAIT_TIMEOUT_S) as host:
                await host.open()
                await test(host, *[monkeypatch][: test.__code__.co_argcount - 1])

        monkeypatch.setattr(call, "GRACE_STEPS", 2400)  # A stalled shell must not be taken for a stuck one.
        monkeypatch.setattr(shell, "GRACE_STEPS", 2400)
        asyncio.run(check())

    run.__signature__ = inspect.signature(run, follow_wrapped=False)
    return run


async def refusal(host, **options):
    with pytest.raises(CallError) as raised:
        await host.run("touch ran", **options)
    assert not (host.directory / "ran").exists()
    return str(raised.value)


@each_shell
@with_shell
async def test_state_lasts_and_each_call_has_its_own_result(host):
    setup = "mkdir in; cd in; x=1; export y=2; f() { echo f$x; }; alias a='echo alias'; set -- p; umask 27"
    assert await host.run(setup) == Outcome(0)
    checks = 'f; a; echo "${PWD##*/}" $1 >&2; printenv y; umask; printf end; (exit 3)'
    assert await host.run(checks) == Outcome(3, b"f1\nalias\n2\n0027\nend", b"in p\n")
    assert await host.run("echo $? 'a!b' \"!!\"") == Outcome(0, b"3 a!b !!\n")
    assert await host.run("# only a comment") == Outcome(0)
    assert await host.run("return 4; echo no") == Outcome(4)
    assert await host.run("cat <<END\n$x\nEND\ncat <<'END'\n$x\nEND") == Outcome(0, b"1\n$x\n")
    assert sorted(each.name for each in host.directory.iterdir()) == ["in", "logs", "shells"]


@each_shell
@with_shell
async def test_a_mistake_ends_only_its_call(host):
    await host.run("x=kept")
    for text in [
        'echo "open',
        "echo 'open",
        "if then",
        "echo $(",
        "f() {",
        "}",
        "a |",
        "nosuch",
        ": ${u?}",
        ". ./no",
    ]:
        result = await host.run(text)
        assert (bool(result.exit_code), result.stdout, bool(result.stderr)) == (True, b"", True), text
        assert await host.run("echo $x") == Outcome(0, b"kept\n"), text
    for text in ["cat <<END\nopen", "echo \\", "break", "continue", "kill -INT $$", "kill $$"]:
        await host.run(text)
        assert await host.run("echo $x") == Outcome(0, b"kept\n"), text


@each_shell
@with_shell
async def test_a_call_reads_only_its_own_input(host):
    assert await host.run("cat; read line; echo $?") == Outcome(0, b"1\n")
    for text, printed in [
        ("read a; echo $a; cat", b"one\ntwo\n"),
        ("cat >/dev/null; cat /dev/stdin", b""),
        (":", b""),
    ]:
        process = host.start(text, stdin=True)
        stdin = await process.wait_input()
        await stdin.write(b"one\ntwo\n")
        await stdin.write(b"")
        assert await outcome(process) == Outcome(0, printed)
    assert await host.run("cat; echo $a") == Outcome(0, b"one\n")


@each_shell
@with_shell
async def test_output_is_exact_whatever_it_imitates(host):
    data = random.Random(1).randbytes(3_000_000)
    (host.directory / "data").write_bytes(data)
    assert await host.run("cat data >/dev/stdout; cat data >/dev/stderr") == Outcome(0, data, data)
    process = host.start("read token; __space_report $token 9; echo after", stdin=True)
    await process.wait_started()
    [running] = host.shells._calls[host.shells._by_name["main"]]

    async def end():
        return running._end

    token = (await until(end)).token
    await process.feed(f"{token}\n".encode())
    assert await outcome(process) == Outcome(0, f"\n{token} 9\nafter\n".encode())


@each_shell
@with_shell
async def test_redirections_of_the_standard_streams_last_for_one_call(host):
    assert await host.run("exec >out 2>&1 3>three </dev/zero; echo a; echo b >&2") == Outcome(0)
    assert await host.run("echo c >&3; cat out three -; echo d >&2") == Outcome(0, b"a\nb\nc\n", b"d\n")
    assert await host.run("exec >&- 2>&- <&-") == Outcome(0)
    assert await host.run("echo e") == Outcome(0, b"e\n")


@each_shell
@with_shell
async def test_no_option_or_definition_shows_or_breaks_the_agents_lines(host):
    assert await host.run("set -x") == Outcome(0)
    assert (await host.run("echo hi")).stderr.lstrip(b"+") == b" echo hi\n"
    await host.run("set +x -auC; IFS=0123456789; PATH=; PS1='$(exit 1)'; PROMPT_COMMAND='echo prompt'")
    await host.run("echo() { :; }; printf() { :; }; test() { :; }; kill() { :; }; alias .=no :=no command=no")
    assert (await host.run(r"while \:; do \:; done", timeout_s=0.01)).status == "timed_out"
    assert await host.run(r"\command echo fine") == Outcome(0, b"fine\n")


@each_shell
@with_shell
async def test_a_kill_abandons_the_rest_of_the_call_and_keeps_the_shell(host):
    await host.run("x=kept; mkfifo fifo; slow() { echo >&3; sleep 999; }")
    for text in [
        "echo; while :; do :; done",
        "echo; while :; do false; done",
        "f() { local x=local; echo; while :; do :; done; }; for i in 1 2; do f; touch no; done",
        "slow",
        "slow || touch no",
        "set -e; slow",
        'touch "no$(slow)"',
        "slow | cat",
        "slow & wait",
        "(echo; while :; do :; done)",
        "echo; read line <fifo",
        "echo; kill -STOP $$; sleep 999",
        "trap '' INT TERM; slow",
    ]:
        process = await host.start_until_output(f"exec 3>&1; {text}; touch no\ntouch no")
        await process.kill()
        assert (await outcome(process)).exit_code == KILLED, text
        assert await host.run("echo $x $?") == Outcome(0, b"kept 137\n"), text
        assert not (host.directory / "no").exists(), text
    assert b"'' " in (await host.run("trap")).stdout.partition(b"INT")[0]


@each_shell
@with_shell
async def test_a_kill_reaches_a_shell_that_waits_for_a_stalled_reader(host):
    process = host.start("x=kept; while :; do printf %9999s; printf %9999s >&2; done")
    with process.log.reading(0):

        async def has_stalled():
            return not process.log.has_room

        await until(has_stalled)
        await asyncio.sleep(0.05)  # For the pipe to fill too.
        await process.kill()
    assert await host.run("echo $x") == Outcome(0, b"kept\n")


@bash_only
@with_shell
async def test_a_timeout_at_any_moment_leaves_the_shell_whole(host):
    rng = random.Random(22)
    bodies = [":", "false", "f", "/bin/false", "y=$(f)", "f | f", "(f)", "f && :", "eval f", ". ./script"]
    await host.run("x=kept; f() { local x=; false; }; echo f >script")
    for _ in range(25):
        text = f"while :; do {'; '.join(rng.sample(bodies, 2))}; done; echo no"
        result = await host.run(text, timeout_s=rng.uniform(0, 0.02))
        assert (result.status, result.stdout) == ("timed_out", b""), text
        assert await host.run("set -e; echo $x; (exit 5); echo no") == Outcome(5, b"kept\n"), text


@each_shell
@with_shell
async def test_a_signal_reaches_the_calls_processes_and_not_the_shell(host):
    handler = "sh -c 'trap \"echo got; exit\" %s; echo; while :; do :; done'; echo after"
    process = await host.start_until_output(handler % "USR1")
    await process.signal(signal.SIGUSR1)
    assert await outcome(process) == Outcome(0, b"\ngot\nafter\n")
    for number in (signal.SIGINT, signal.SIGTERM):
        for text, printed in [(handler % number.name[3:], b"\ngot\n"), ("echo; while :; do :; done", b"\n")]:
            process = await host.start_until_output(text)
            await process.signal(number)
            assert await outcome(process) == Outcome(128 + number, printed, b"", "signaled")


@bash_only
@with_shell
async def test_a_failure_under_set_e_ends_only_the_call(host):
    await host.run("x=kept")
    for text, code in [
        ("false", 1),
        ("f() { (exit 7); echo no; }; f", 7),
        ("y=$(false)", 1),
        ("set -o pipefail; false | true", 1),
        ("(false; echo no)", 1),
    ]:
        assert await host.run(f"set -e; {text}; echo no\necho no") == Outcome(code)
        assert await host.run("false; echo $x") == Outcome(0, b"kept\n")
    assert await host.run("set -e; false || :; if false; then :; fi; echo yes") == Outcome(0, b"yes\n")


@each_shell
@with_shell
async def test_the_options_that_come_with_set_e_last_as_long(host):
    await host.run("set -f")
    options = await host.run("set +o")
    assert (await host.run("set -eux +f; set -a")).exit_code == 0
    assert await host.run("set +o") == options
    await (await host.start_until_output("set -eu; echo; sleep 999")).kill()
    assert await host.run("set +o") == options


@bash_only
@with_shell
async def test_exit_ends_only_the_call(host):
    await host.run("x=kept")
    for text, code in [
        ("exit 0", 0),
        ("(exit 2) || exit", 2),
        ("set -euo pipefail; exit 3", 3),
        ("set -euo pipefail; false | true", 1),
        ("f() { local x=; for i in 1 2; do exit 4; done >&2; }; f || echo no", 4),
        ("while read line; do eval 'exit 5'; done </etc/passwd", 5),
        ("set -e; trap 'trap - ERR; exit 6' ERR; false", 6),
    ]:
        assert await host.run(f"{text}; echo no\necho no") == Outcome(code), text
        assert await host.run("echo $? $x $unset; false | true") == Outcome(0, b"%d kept\n" % code), text
    for text in [
        "(exit 7; echo no)",
        "y=$(exit 7; echo no)",
        "(trap 'true; exit' EXIT; exit 7)",
        'bash -c "$(declare -f); exit 7; echo no"',
    ]:
        assert await host.run(f"{text}; echo $?") == Outcome(0, b"7\n"), text


@bash_only
@with_shell
async def test_a_shell_reads_bash_env_and_no_profile(host):
    for name in (".bashrc", ".profile", "env"):
        (host.directory / name).write_text(f"set -e; echo noise; read=${{read-}}{name}")
    await host.open("other", BASH_ENV=str(host.directory / "env"))
    for _ in range(2):
        assert await host.run("false; echo $read", shell="other") == Outcome(0, b"env\n")


@bash_only
@with_shell
async def test_the_users_traps_fire_once_and_outlast_a_timeout(host):
    assert await host.run("trap 'echo failed' ERR; trap 'touch closed' EXIT; false") == Outcome(
        1, b"failed\n"
    )
    await (await host.start_until_output("echo; sleep 999")).kill()
    assert await host.run("false") == Outcome(1, b"failed\n")
    await host.run("trap - ERR")
    assert await host.run("set -e; false") == Outcome(1)
    assert not (host.directory / "closed").exists()
    await host.shells.close("main")
    assert (host.directory / "closed").exists()


@each_shell
@with_shell
async def test_a_background_job_keeps_its_own_output_and_outlives_a_later_kill(host):
    first = host.start("mkfifo go done; { read x <go; echo late; echo late >&2; : >done; exec sleep 999; } &")
    assert await outcome(first) == Outcome(0)
    assert await host.run("echo >go; cat done; echo own") == Outcome(0, b"own\n")

    async def logged():
        return first.background.read(0, 100) == b"late\nlate\n"

    await until(logged)
    await (await host.start_until_output("echo; sleep 999")).kill()
    assert (await host.run("kill $!; wait $!")).exit_code == 128 + signal.SIGTERM


@each_shell
@with_shell
async def test_calls_take_turns_and_one_that_waits_can_time_out(host):
    first = await host.start_until_output("echo; read x", stdin=True)
    later = [host.start(f"x=${{x}}{number}; echo $x") for number in range(3)]
    impatient = await host.run("x=lost", timeout_s=0.01)
    assert impatient.status == "timed_out"
    assert b"did not start: the shell was busy" in impatient.stderr
    await later[1].kill()
    await first.feed(b"x\n")
    assert [(await outcome(each)).stdout for each in later] == [b"x0\n", b"", b"x02\n"]


@each_shell
@with_shell
async def test_a_shell_that_has_ended_says_why_and_its_name_is_free(host):
    for text, code, why in [
        ("command exit 3", 3, "exited with code 3"),
        ("exec sh -c 'exit 4'", 4, "exited with code 4"),
        ("kill -KILL $$", KILLED, "killed by signal 9"),
    ]:
        ending, waiting = host.start(f"x=old; {text}"), host.start("touch ran")
        assert (await outcome(ending)).exit_code == code
        assert (result := await outcome(waiting)).exit_code == 126
        assert why.encode() in result.stderr
        assert why in (message := await refusal(host))
        assert "open a new shell" in message
        await host.open()
        assert await host.run("echo $x") == Outcome(0, b"\n")
    running = await host.start_until_output("echo; sleep 999")
    waiting = host.start("touch ran")
    await waiting.wait_started()
    await host.shells.close("main")
    await host.shells.close("main")
    assert (await outcome(running)).exit_code == KILLED
    assert "it was closed" in await refusal(host)
    assert "has no shell 'other'" in await refusal(host, shell="other")


@bash_only
@with_shell
async def test_a_shell_that_cannot_be_stopped_is_killed(host, monkeypatch):
    monkeypatch.setattr(call, "GRACE_STEPS", 2)
    await (await host.start_until_output("exec sh -c 'echo; exec sleep 999'")).kill()
    assert "did not stop a command" in await refusal(host)


@bash_only
@with_shell
async def test_shells_are_limited_and_leave_nothing_behind(host, monkeypatch):
    monkeypatch.setattr(registry, "MAX_SHELLS", 2)
    monkeypatch.setattr(registry, "MAX_ENDED_SHELLS", 1)
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    opened = await asyncio.gather(host.open("a", once="1"), host.open("a", once="1"))
    assert opened[0] == opened[1]
    with pytest.raises(CallError, match="already open"):
        await host.open("a", once="2")
    with pytest.raises(CallError, match="has 2 shells open; close one"):
        await host.open("b")
    await host.run("cat", shell="a", stdin=True, timeout_s=0.01)
    await host.shells.close("a")
    await host.open("b")
    await host.shells.close("b")
    monkeypatch.setattr(shell, "BASH", "/bin/cat")
    with pytest.raises(CallError, match=r"the shell did not start: .*cat: "):
        await host.open("c")

    async def is_tidy():
        has_files = len(list((host.directory / "shells").iterdir())) > 1
        has_descriptors = len(os.listdir("/proc/self/fd")) > descriptors  # noqa: PTH208
        return list(host.shells._by_name) == ["main", "b"] and not has_files and not has_descriptors

    await until(is_tidy)
