"""`space ps`, `logs`, `kill` and `info`, and Docker's options for `exec`."""

import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_group

from space.cli import commands, launch, logs
from space.cli.main import build_app
from space.cli.terminal_text import TerminalFilter
from space.client.history import OutputChunk, OutputPage, command_line
from tests.harness.api import queue_create
from tests.harness.terminal import Window
from tests.harness.waiting import eventually

FRAGMENTS = [
    b"\x1b",
    b"[",
    b"]",
    b"31",
    b"m",
    b"2J",
    b"52;c;",
    b"\x07",
    b"\\",
    b"\xc2",
    b"\x9b",
    b"a\n",
    b"P",
]


def filtered(*parts):
    text_filter = TerminalFilter()
    return "".join(map(text_filter.feed, parts)) + text_filter.feed(b"", is_last=True)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_only_colours_reach_a_terminal_however_the_output_is_cut(parts):
    shown = filtered(*parts)
    assert shown == filtered(b"".join(parts))
    assert re.sub(r"\x1b\[[0-9;:]*m|\n", "", shown).isprintable()


def test_a_terminal_gets_text_and_colours():
    written = "\x1b[2J\x1b]0;title\x07\x1b[31mé\x1b[0m\t\x0e\r\n".encode()
    assert filtered(written) == "\x1b[31mé\x1b[0m\t\\x0e\r\n"


@given(st.text("a\n", max_size=30), st.integers(0, 8))
def test_the_tail_is_the_last_lines(text, count):
    command, data = SimpleNamespace(id="p", output_bytes=len(text)), text.encode()

    def read(_, offset):
        chunk = OutputChunk("stdout", offset, data[offset : offset + 3])
        return OutputPage(command, [chunk], offset + len(chunk.data), False)

    reader = logs._Reader(None, "s", count, False, None)
    reader._read = read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "MIB", 7)
        offset = reader._first_offset(command)
    assert text[offset:] == "".join(text.splitlines(keepends=True)[-count:] if count else [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exec -it box bash -it", {"tty": True, "interactive": True, "command": ["bash", "-it"]}),
        ("exec -dit -u me box top", {"tty": True, "detach": True, "user": "me", "sandbox": "box"}),
        ("run -it --image alpine sh", {"tty": True, "template": None, "command": ["sh"]}),
        ("run -i -t node node -it", {"tty": False, "template": "node", "command": ["node", "-it"]}),
    ],
)
def test_dockers_short_options_work(monkeypatch, line, expected):
    calls = []
    monkeypatch.setattr(launch, "launch", lambda arguments: calls.append(arguments._asdict()) or 0)
    get_group(build_app("commands")).main(line.split(), standalone_mode=False)
    assert {name: calls[0][name] for name in expected} == expected


@pytest.mark.parametrize(
    ("argv", "line"),
    [
        (["/bin/bash", "-l", "-c", "cd /; ls"], "cd /; ls"),
        (["sh", "-c", "echo $0", "name"], "sh -c 'echo $0' name"),
        (["python3", "-c", "print(1)"], "python3 -c 'print(1)'"),
        (commands._SHELL, "shell"),
        ([*commands._SHELL, "make test"], "make test"),
        ([], ""),
    ],
)
def test_a_command_is_shown_as_it_was_typed(argv, line):
    assert command_line(argv) == line


def test_a_read_only_key_gets_the_info_but_no_commands(api, organization):
    sandbox_id = queue_create(organization.http, metadata={"note": "\x1b[2J"}).json()["sandbox_id"]
    key = organization.key("read-only")["key"]
    described = api.cli("info", sandbox_id, SPACE_API_KEY=key).stdout
    assert re.search(r"State: +creating\n.*Metadata: +note=\\x1b\[2J\n$", described, re.DOTALL)
    refused = api.cli("ps", sandbox_id, SPACE_API_KEY=key)
    assert (refused.returncode, "needs the role member" in refused.stderr) == (125, True)


def test_a_detached_command_is_listed_followed_and_killed(server):
    box = server.client.create()
    script = "printf 'a\\nb\\n'; until [ -e /tmp/go ]; do sleep .05; done; echo c >&2; sleep 600 & : \x1b[2J"
    process_id = server.cli("exec", "-d", box.id, "sh", "-c", script).stdout.strip()
    eventually(lambda: box.process(process_id).output().stdout == "a\nb\n", "its first output")

    with (
        server.spawn("logs", "-f", "-n", "1", box.id, process_id[-12:], text=True) as one,
        server.spawn("logs", "-f", box.id, text=True) as every,
    ):
        try:
            assert (one.stdout.readline(), every.stdout.readline()) == ("b\n", "a\n")
            box.files.write("/tmp/go", "")
            box.process(process_id).wait()
            [left] = eventually(
                lambda: [each for each in box.background_processes() if each.command == ["sleep", "600"]],
                "the sleep",
            )
            table = server.cli("ps", "-a", "--no-trunc", box.id).stdout
            assert re.search(rf"{process_id} .* exited \(0\) +root +printf .*\\x1b\[2J\n", table)
            assert re.search(rf"\n{left.pid} +root +sleep 600 +{process_id} printf", table)
            assert "\x1b" not in table
            assert json.loads(server.cli("info", "--json", box.id).stdout)["background_processes"] == 1

            killed = server.cli("kill", box.id, str(left.pid), "1", check=False)
            assert (killed.returncode, killed.stderr) == (1, "space: no background process has the pid 1\n")
            assert (one.stdout.read(), one.stderr.read(), one.wait()) == ("", "c\n", 0)

            box.run("echo later")
            assert [every.stdout.readline() for _ in range(2)] == ["b\n", "later\n"]
            box.delete()
            notes = every.stderr.read()
            assert (every.wait(), notes.endswith("the sandbox was deleted\n")) == (0, True), notes
            assert f"<== {process_id[-12:]} exited (0) after" in notes
            assert "$ echo later\n" in notes
        finally:
            one.kill()
            every.kill()


def test_exec_it_gives_a_terminal_and_its_log_cannot_control_one(server, sandbox):
    script = r"read word; printf '\033]0;title\007%s\n' $word$word; tty"
    with Window(server, "exec", "-it", sandbox.id, "sh", "-c", script) as window:
        window.type("ab\r")
        assert b"\x1b]0;title\x07abab" in window.until("/dev/pts/")
    with Window(server, "logs", sandbox.id, sandbox.history()[0].id) as window:
        assert b"\nabab" in window.until("/dev/pts/")
