"""The real OpenSSH client and rsync, against real sandboxes."""

import random
import select
import socket
import struct

import pytest

from space.cli import ssh_config
from tests.harness import sites
from tests.harness.images import load
from tests.harness.loopback import free_port
from tests.harness.oci import layer, member, oci_archive
from tests.harness.openssh import OpenSsh
from tests.harness.waiting import eventually

DATA = random.Random(0).randbytes(3 << 20)
ODD = "a 'b'\n\"c\" $d é"
CARELESS = (
    "Host *\n  ForwardAgent yes\n  IdentityAgent SSH_AUTH_SOCK\n  StrictHostKeyChecking yes\n  User me\n"
    "  SendEnv LANG LC_* NOT_SET\n  SetEnv TERM=vt100\n"
)


@pytest.fixture(scope="module")
def box(shared_server):
    with shared_server.client.create(name="SSH.box", env={"ODD": ODD}) as created:
        yield created


@pytest.fixture(scope="module")
def client(shared_server, tmp_path_factory):
    """It has no variables that name the server, like an editor that was started from a menu."""
    client = OpenSsh(shared_server, tmp_path_factory.mktemp("a 100% home"), CARELESS)
    assert client.space("ssh-config", "--install", check=False).returncode == 0
    del client.env["SPACE_DATA_DIR"]
    return client


def test_space_ssh_runs_a_command_as_exec_would_on_a_remote_server(shared_server, box, tmp_path):
    client = OpenSsh(shared_server, tmp_path, "this would not parse")
    del client.env["SPACE_DATA_DIR"]
    client.env |= {"SPACE_API_URL": shared_server.url, "SPACE_API_KEY": shared_server.api_key}
    facts = 'id; pwd; echo "$ODD $PATH $HOME"; yes | head -1'
    done = client.space(
        "ssh", "SSH.box", "-T", f"{facts}; cat; echo oops >&2; exit 7", typed=DATA, check=False
    )
    assert (done.returncode, done.stderr) == (7, b"oops\n")
    assert done.stdout == box.run(facts).stdout.encode() + DATA
    logs = shared_server.cli("logs", box.id)
    assert "$ /.space/ssh/serve" in logs.stderr
    assert "SSH-2.0" not in logs.stdout


def test_a_user_gets_a_terminal_and_what_it_leaves_running_stays(client, box):
    typed = b"setsid sleep 4321 >/dev/null 2>&1 & until pgrep -fx 'sleep 4321'; do :; done\n"
    typed += b"echo $(id -un):$PWD:$(tty | cut -c1-8); exit\n"
    assert b"user:/home/user:/dev/pts" in client.run("ssh", "-tt", "user@SSH.box.sandbox", typed=typed).stdout
    eventually(lambda: box.run("ls -A /dev/shm").stdout == "", "the server to clean up")
    assert box.run(["pkill", "-fx", "sleep 4321"]).exit_code == 0


def test_scp_sftp_and_rsync_copy_files(client, box):
    (source := client.home / "project").mkdir()
    (source / "da ta").write_bytes(DATA)
    client.run("rsync", "-az", "project/", f"{box.id}.sandbox:synced")
    client.run("sftp", "-b", "-", f"{box.id}.sandbox", typed=b"rename 'synced/da ta' synced/moved\n")
    client.run("scp", f"{box.id}.sandbox:~root/synced/moved", "back")
    assert (client.home / "back").read_bytes() == box.files.read("synced/moved") == DATA


def test_a_user_without_a_home_starts_in_the_working_directory(client, box):
    shown = client.run("ssh", "nobody@SSH.box.sandbox", "pwd").stdout.decode()
    assert shown == box.run("pwd", user="nobody").stdout


def test_an_editor_gets_a_shell_on_its_input_and_forwards_but_no_agent(client, box, monkeypatch):
    sites.serve(box)
    local, dynamic = free_port(), free_port()
    forwards = ("-L", f"127.0.0.1:{local}:localhost:{sites.ECHO_PORT}", "-D", f"127.0.0.1:{dynamic}")
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind(str(path := client.home / "agent"))
        agent.listen()
        monkeypatch.setitem(client.env, "SSH_AUTH_SOCK", str(path))
        with client.spawn("ssh", "-T", *forwards, "SSH.box.sandbox", "bash") as editor:
            assert ask(editor, "echo [$SSH_AUTH_SOCK]") == "[]"
            assert echoed(local, b"direct") == b"directbye"
            socks4 = struct.pack("!BBH4Bx", 4, 1, sites.ECHO_PORT, 127, 0, 0, 1)
            assert echoed(dynamic, socks4, b"dynamic") == b"dynamicbye"
        assert editor.returncode == 0
        assert not select.select([agent], [], [], 0)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("RemoteForward /tmp/gpg /run/user/gpg", b"sets RemoteForward for every sandbox"),
        ("SendEnv MY_* LANG\nSetEnv TERM=vt100 OTHER=hunter2", b"gives every sandbox MY_TOKEN, OTHER"),
    ],
    ids=["forward", "variables"],
)
def test_what_every_host_is_given_is_refused(shared_server, box, tmp_path, settings, cause):
    client = OpenSsh(shared_server, tmp_path, f"Host *\n{settings}\n")
    client.env["MY_TOKEN"] = "hunter2"
    client.space("ssh-config", "--install", check=False)
    refused = client.run("ssh", "SSH.box.sandbox", "true", check=False)
    assert (refused.returncode, b"hunter2" in refused.stderr) == (255, False)
    assert cause in refused.stderr


@pytest.mark.parametrize(("user", "is_matched"), [("plain", True), ("a'b", False), ("a\\b", False)])
def test_a_user_that_could_escape_its_quotes_never_reaches_a_shell(shared_server, tmp_path, user, is_matched):
    client = OpenSsh(shared_server, tmp_path, f'User "{user}"\n{ssh_config.entry("sandbox", [], [])}')
    assert (b"ssh-proxy" in client.run("ssh", "-TG", "work.sandbox").stdout) == is_matched


@pytest.mark.parametrize(
    ("host", "cause"),
    [("absent", "no sandbox has the id or name 'absent'"), ("absent@SSH.box", "has no user 'absent'")],
)
def test_a_failure_says_why(client, box, host, cause):
    failed = client.run("ssh", f"{host}.sandbox", "true", check=False)
    assert failed.returncode == 255
    assert cause in failed.stderr.decode()


@pytest.mark.exhaustive
def test_a_connection_outlasts_a_fork_and_a_suspend_and_stays_with_its_sandbox(client, server):
    parent = server.client.create()
    with client.spawn("ssh", f"{parent.id}.sandbox") as shell:
        assert ask(shell, "kept=1; echo ready") == "ready"
        [child] = parent.fork()
        parent.suspend()
        parent.wake()
        assert ask(shell, "touch /marked; echo $kept") == "1"
    assert client.run("ssh", f"{child.id}.sandbox", "test -e /marked || echo no").stdout == b"no\n"
    assert parent.files.exists("/marked")


@pytest.mark.exhaustive
def test_an_image_needs_no_shell_library_or_user(client, server, tmp_path):
    env = ["HOME=/a b:c", "LD_PRELOAD=/absent.so", "log.level=1"]
    config = {"User": "4321", "WorkingDir": "/work", "Env": env}
    root = layer(member("a b:c/", mode=0o777), member("work/", mode=0o777))
    load(server, tmp_path, "bare-ssh", oci_archive([root], {"config": config}))
    bare = server.client.create("bare-ssh")
    host = f"{bare.id}.sandbox"
    assert client.run("ssh", host, "id -u; pwd").stdout == b"4321\n/a b:c\n"
    assert b"[/dev/pts/" in client.run("ssh", "-tt", host, "echo [$SSH_TTY]").stdout
    (source := tmp_path / "source").write_bytes(DATA)
    for name, *command in (("~/new", "scp"), ("old", "scp", "-O"), ("synced", "rsync", "-a")):
        done = client.run(*command, source, f"{host}:{name}")
        assert bare.files.read(f"/a b:c/{name.removeprefix('~/')}") == DATA, done
    bare.delete()
    server.client.templates.delete("bare-ssh")


def ask(shell, command):
    shell.stdin.write(f"{command}\n".encode())
    shell.stdin.flush()
    return shell.stdout.readline().decode().strip()


def echoed(port, *messages):
    """With two messages, the first is a SOCKS request."""
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as replies:
        for request in messages[:-1]:
            connection.sendall(request)
            assert replies.read(8)[:2] == b"\0\x5a"
        connection.sendall(messages[-1])
        connection.shutdown(socket.SHUT_WR)
        return replies.read()
