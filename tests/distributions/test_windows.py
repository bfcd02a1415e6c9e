"""The client's wheel on Python for Windows, under Wine, against a real server."""

import json
import signal
from pathlib import Path

import pytest

from tests.harness.distributions import ROOT, wheel_of
from tests.harness.wine import running_windows, windows_path

pytestmark = pytest.mark.exhaustive

EVERY_BYTE = bytes(range(256)) * 1000


@pytest.fixture(scope="module")
def windows(shared_server, tmp_path_factory):
    with running_windows(directory := tmp_path_factory.mktemp("windows")) as windows:
        windows.install(f"{wheel_of(ROOT / 'sdk/python', directory / 'wheel')}[mcp]")
        windows.env |= {"SPACE_API_URL": shared_server.url, "SPACE_API_KEY": shared_server.api_key}
        yield windows


def test_the_sdk(windows):
    assert windows.python(windows_path(Path(__file__).with_name("client_program.py"))).stdout == b"done\r\n"


def test_a_command_gets_its_bytes_and_gives_its_exit_code(windows, sandbox):
    done = windows.space("exec", sandbox.id, "-c", "cat; echo é >&2; exit 3", stdin=EVERY_BYTE, check=False)
    assert (done.returncode, done.stderr, done.stdout) == (3, "é\n", EVERY_BYTE)


def test_a_command_ends_though_its_input_stays_open(windows):
    with windows.spawn("-m", "space", "run", "echo", "42") as process:
        assert (process.stdout.read(), process.wait()) == (b"42\n", 0)


def test_a_command_ends_when_its_reader_has_gone(windows, sandbox):
    with windows.spawn("-m", "space", "exec", sandbox.id, "yes") as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE, process.stderr.read()


def test_ctrl_c_reaches_the_command(windows, sandbox):
    script = "trap 'exit 7' INT; echo ready; while :; do sleep 0.1; done"
    interrupting = (
        "import signal, sys, threading; from space.cli.main import main;"
        "threading.Thread(target=lambda: (sys.stdin.read(), signal.raise_signal(signal.SIGINT))).start();"
        "main()"
    )
    with windows.spawn("-c", interrupting, "exec", "-n", sandbox.id, "-c", script) as process:
        assert process.stdout.readline() == b"ready\n"
        process.stdin.close()
        assert process.wait() == 7


def test_arguments_are_not_expanded_and_output_is_utf8(windows, sandbox, tmp_path):
    (tmp_path / "local").touch()
    for name in ("%SPACE_API_KEY%✓", "*"):
        windows.space("file", "mkdir", f"{sandbox.id}:/tmp/names/x", cwd=tmp_path)
        windows.space("file", "mv", f"{sandbox.id}:/tmp/names/x", f"/tmp/names/{name}", cwd=tmp_path)
    listed = windows.space("file", "ls", f"{sandbox.id}:/tmp/names").stdout.decode().removesuffix("\n")
    assert [line.rpartition("/")[2] for line in listed.split("\n")] == ["%SPACE_API_KEY%✓", "*"]


def test_cp_takes_drives_and_backslashes(windows, sandbox, tmp_path):
    (tmp_path / "a.sh").write_bytes(EVERY_BYTE)
    for source in (path := windows_path(tmp_path / "a.sh"), path.replace("\\", "/"), f"\\\\?\\{path}"):
        windows.space("cp", source, f"{sandbox.id}:/tmp/copies/")
        assert [(each.name, each.mode & 0o777) for each in sandbox.files.list("/tmp/copies")] == [
            ("a.sh", 0o755)
        ]
    windows.space("cp", f"{sandbox.id}:/tmp/copies/a.sh", windows_path(tmp_path / "new") + "\\")
    assert (tmp_path / "new/a.sh").read_bytes() == EVERY_BYTE


@pytest.mark.parametrize("name", ["..\\out", "C:out", "a:stream", "nul.txt", "a."])
def test_a_name_that_windows_reads_differently_is_not_downloaded(windows, sandbox, tmp_path, name):
    sandbox.files.write(f"/tmp/{tmp_path.name}/{name}", "x")
    (tmp_path / "in").mkdir()
    for source in (".", name):
        done = windows.space(
            "cp", f"{sandbox.id}:/tmp/{tmp_path.name}/{source}", "in", cwd=tmp_path, check=False
        )
        assert "cannot be a name on Windows" in done.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["in"]


def test_names_that_differ_only_in_case_are_not_merged(windows, sandbox, tmp_path):
    sandbox.run("mkdir /tmp/cases && cd /tmp/cases && echo upper >A && echo lower >a").check()
    done = windows.space("cp", f"{sandbox.id}:/tmp/cases/.", windows_path(tmp_path), check=False)
    assert "would replace another file" in done.stderr


def test_a_synced_directory_takes_changes_to_read_only_files(windows, tmp_path):
    for name in ("changed", "removed"):
        (tmp_path / name).write_text("old")
        (tmp_path / name).chmod(0o444)
    script = "rm -f changed removed && printf new >changed"
    windows.space("run", "-v", f"{windows_path(tmp_path)}:/src:sync", "-c", script, cwd=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"changed": "new"}


def test_a_credential_helper_is_taken_from_path_and_not_the_working_directory(windows, tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "x"}')
    for directory in ("here", "installed"):
        (tmp_path / directory).mkdir()
        answer = json.dumps({"Username": directory, "Secret": "pw"})
        (tmp_path / directory / "docker-credential-x.cmd").write_text(f"@echo {answer}\r\n")
    env = {"DOCKER_CONFIG": windows_path(tmp_path), "WINEPATH": f".;{windows_path(tmp_path / 'installed')}"}
    code = "from space.client.docker_config import logins_for; print(*logins_for(['a.test/b'])['a.test'])"
    assert windows.python("-c", code, env=env, cwd=tmp_path / "here").stdout == b"installed pw\r\n"


def test_a_saved_login_is_used_and_no_local_server_is_looked_for(windows, shared_server, tmp_path):
    env = {"SPACE_API_URL": "", "SPACE_API_KEY": "", "XDG_CONFIG_HOME": windows_path(tmp_path)}
    for line in ("ls", "run true", "env"):
        assert "runs only on Linux" in windows.space(*line.split(), env=env, check=False).stderr
    assert "only Space's client is installed" in windows.space("up", env=env, check=False).stderr
    windows.space("admin", "login", shared_server.url, stdin=f"{shared_server.api_key}\r\n".encode(), env=env)
    assert windows.space("run", "echo", "42", env=env).stdout == b"42\n"


def test_the_mcp_server(windows, sandbox):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    with windows.spawn("-m", "space", "mcp", "--sandbox", sandbox.id) as process:

        def send(method, params, **fields):
            message = {"jsonrpc": "2.0", "method": method, "params": params, **fields}
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()
            return fields and (process.stdout.readline() or process.stderr.read()).decode()

        assert "serverInfo" in send("initialize", hello, id=1)
        send("notifications/initialized", {})
        assert "42✓" in send(
            "tools/call", {"name": "run_command", "arguments": {"command": "echo $((6*7))✓"}}, id=2
        )
        process.stdin.close()
        assert process.wait() == 0
