import json
import signal
import subprocess
import termios

import httpx
import pytest

from space.cli.keyboard import Escape, TerminalClosed
from tests.harness import sites
from tests.harness.terminal import Window
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


def piped(server, data, *arguments):
    with server.spawn(*arguments, stdin=subprocess.PIPE) as process:
        return process.communicate(data, WAIT_TIMEOUT_S)[0], process.returncode


def test_input_is_passed_on_unless_it_is_declined(server, sandbox):
    assert piped(server, b"x\n", "run", "--", "cat") == (b"x\n", 0)
    assert piped(server, bytes(9_000_000), "exec", sandbox.id, "--", "head", "-c", "1") == (b"\0", 0)
    assert piped(server, b"x\n", "exec", "-n", sandbox.id, "--", "cat") == (b"", 0)
    assert piped(server, b"echo $((6 * 7)); exit 3\n", "shell", sandbox.id) == (b"42\n", 3)
    with server.spawn("exec", sandbox.id, "--", "true", stdin=subprocess.PIPE) as still_open:
        assert still_open.wait(WAIT_TIMEOUT_S) == 0


def test_a_shell_follows_its_window_and_gives_the_terminal_back(server, sandbox):
    with Window(server, "shell", sandbox.id) as window:
        window.until("# ")
        window.type("stty size\r")
        window.until("30 100")
        window.resize(90, 20)
        window.type(
            "until stty size | grep '20 90'; do sleep 0.1; done; sh -c 'echo asleep$?; exec sleep 999'\r"
        )
        window.until("asleep0")
        window.type("\x03")
        window.until("# ")
        window.type("exit 3\r")
        assert window.process.wait(WAIT_TIMEOUT_S) == 3
        assert termios.tcgetattr(window.fd) == window.modes_before


def test_the_escape_hangs_up(server, sandbox):
    escape = Escape()
    assert escape.filter(b"a~.\r~~.\r~x\r~") == b"a~.\r~.\r~x\r"
    with pytest.raises(TerminalClosed):
        escape.filter(b".")
    with Window(server, "shell", sandbox.id) as window:
        window.until("# ")
        window.type("~.")
        assert window.process.wait(WAIT_TIMEOUT_S) == 128 + signal.SIGHUP
    eventually(lambda: not sandbox.processes(), "the shell to end")


def test_cp_places_things_as_cp_does(server, sandbox, tmp_path):
    (tmp_path / "dir").mkdir()
    (tmp_path / "dir/a:b").write_text("text")
    sandbox.files.mkdir("/cp")
    for source, destination in (
        ("dir", "/cp"),
        ("dir", "/cp/new"),
        ("dir/.", "/cp"),
        ("dir/a:b", "/cp/made/"),
    ):
        server.cli("cp", f"{tmp_path}/{source}", f"{sandbox.id}:{destination}")
    assert piped(server, b"piped", "cp", "-", f"{sandbox.id}:/cp/in")[1] == 0
    assert server.cli("cp", f"{sandbox.id}:/cp/in", "-").stdout == "piped"
    with Window(server, "cp", f"{sandbox.id}:/cp", str(tmp_path)) as window:
        window.until("━")
        assert window.process.wait(WAIT_TIMEOUT_S) == 0
    found = sorted(
        str(path.relative_to(tmp_path / "cp")) for path in (tmp_path / "cp").rglob("*") if path.is_file()
    )
    assert found == ["a:b", "dir/a:b", "in", "made/a:b", "new/a:b"]
    missing = server.cli("cp", f"{sandbox.id}:/absent", str(tmp_path), check=False)
    assert (missing.returncode, missing.stderr) == (125, "space: /absent: No such file or directory\n")


def test_a_link_from_one_copy_does_not_lead_the_next_outside(server, sandbox, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    sandbox.run(f"mkdir /trap; ln -s {outside} /trap/door").check()
    server.cli("cp", f"{sandbox.id}:/trap", f"{tmp_path}/into")
    sandbox.run("rm /trap/door; mkdir /trap/door; touch /trap/door/planted").check()
    assert server.cli("cp", f"{sandbox.id}:/trap/door", f"{tmp_path}/into", check=False).returncode == 2
    server.cli("cp", f"{sandbox.id}:/trap/.", f"{tmp_path}/into", check=False)
    assert list(outside.iterdir()) == []


def test_file_commands_print_a_guests_names_as_text(server, sandbox):
    server.cli("file", "mkdir", f"{sandbox.id}:/f/a")
    server.cli("file", "mv", f"{sandbox.id}:/f/a", "/f/\x1b[2J")
    assert server.cli("file", "ls", f"{sandbox.id}:/f").stdout.endswith("/f/\\x1b[2J\n")
    with server.spawn("file", "watch", "--json", f"{sandbox.id}:/f") as watch:
        watch.stderr.readline()
        server.cli("file", "rm", "-r", f"{sandbox.id}:/f")
        assert json.loads(watch.stdout.readlines()[-1]) == {"kind": "removed", "path": "/f"}


def test_ports(server):
    sites.serve(sandbox := server.client.create())
    with server.spawn("port-forward", sandbox.id, f"0:{sites.HTTP_PORT}") as forward:
        address = forward.stdout.readline().split()[0].decode()
        assert httpx.get(f"http://{address}/page", trust_env=False).json()["path"] == "/page"
        forward.terminate()
    assert forward.returncode == 0
    assert "/?space_token=prt_" in server.cli("port", "open", sandbox.id, "8000").stdout
    assert server.cli("port", "ls", sandbox.id).stdout.split()[3:5] == ["8000", "private"]
    server.cli("port", "close", sandbox.id, "8000")
    assert sandbox.ports.list() == []


def test_volumes(server):
    server.cli("volume", "create", "notes", "--size", "64M")
    server.cli("run", "-v", "notes:/data", "--", "sh", "-c", "echo kept >/data/note")
    assert server.cli("run", "-v", "notes:/data:RO", "--", "cat", "/data/note").stdout == "kept\n"
    [listed] = json.loads(server.cli("volume", "ls", "--json").stdout)
    assert (listed["size_mib"], listed["writer_id"], bool(listed["saved_at"])) == (64, None, True)
    server.cli("volume", "rm", "notes")


def test_an_env_file_reads_the_same_however_it_was_saved(server, sandbox, tmp_path):
    text = "A=1\n# note\nB='two words'\nC=from the file"
    for raw in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        (tmp_path / "env").write_bytes(raw)
        arguments = (
            "--env-file",
            tmp_path / "env",
            "-e",
            "C=3",
            sandbox.id,
            "--",
            "sh",
            "-c",
            'echo "$A|$B|$C"',
        )
        assert server.cli("exec", *arguments).stdout == "1|two words|3\n"
