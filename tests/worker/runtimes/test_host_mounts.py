"""Directories of the user's machine in a sandbox: live where the runtime can, and else synced."""

import os
import signal
import socket
import stat
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

from space import Conflict, FailedPrecondition, Forbidden, InvalidRequest
from space.client.sync.remote import RemoteDirectory
from space.linux import libc
from tests.harness.host_mounts import TENANT, read_tree, write_tree
from tests.harness.waiting import eventually

OWNER = (61_234, 61_235)


@pytest.fixture(autouse=True)
def records(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setitem(server.env, "XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def project(mount_root):
    """A directory that the operator's key may mount live, and that is not root's."""
    directory = Path(tempfile.mkdtemp(dir=mount_root / "operators"))
    write_tree(directory, {"sub/file": "hello"}).chmod(0o755)
    for path in (directory, *directory.rglob("*")):
        os.chown(path, *OWNER)
    return directory


@pytest.fixture
def live(runtime, create):
    if runtime != "gvisor":
        pytest.skip("a virtual machine has no shared filesystem")
    return lambda directory, how="rw", **options: create(
        host_mounts={"/src": f"{directory}:{how},live"}, **options
    )


def owner_of(path):
    return path.lstat().st_uid, path.lstat().st_gid


def server_of(directory):
    """Returns /proc/PID of the process that serves it."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "root").samefile(directory):
                return process
    raise AssertionError(f"no process has {directory} as its root")


def test_run_works_on_the_users_project_on_every_runtime(server, runtime, project):
    script = "cat file && echo made >out && mkdir -p ../a/b && ln -s file link && rm file && pwd"
    with server.spawn(
        *("run", "--runtime", runtime, "-v", "..:/src", "sh", "-c", script), cwd=project / "sub", text=True
    ) as cli:
        output, notes = cli.communicate()
    assert (cli.returncode, output) == (0, "hello/src/sub\n"), notes
    assert read_tree(project) == {"sub/out": "made\n", "sub/link": "->file", "a/b/": ""}
    assert {owner_of(path) for path in project.rglob("*")} == {OWNER}
    assert ("synced both ways" in notes and "no shared filesystem" in notes) == (runtime != "gvisor")


def test_a_live_directory_changes_at_once_and_gives_the_guest_nothing_more(live, project, mount_root):
    outside = write_tree(project.with_name(f"{project.name}-outside"), {"secret": "kept", "linked": "kept"})
    os.chown(outside / "linked", *OWNER)
    (project / "hard").hardlink_to(outside / "linked")
    write_tree(project, {"up": f"->../{outside.name}", "abs": f"->{outside}", "roots": "root's"})
    (project / "roots").chmod(0o600)
    os.mknod(project / "device", stat.S_IFCHR | 0o666, os.makedev(1, 5))
    with socket.socket(socket.AF_UNIX) as listener, live(project, mount_user="user") as sandbox:
        listener.bind(f"/proc/self/fd/{(fd := os.open(project, os.O_PATH))}/socket")
        os.close(fd)
        (project / "socket").chmod(0o777)
        listener.listen()
        assert sandbox.info().host_mounts == [
            {"host_path": str(project), "mount": "/src", "permissions": "rw"}
        ]

        def succeeds(script, user="root"):
            return sandbox.run(script, cwd="/src", user=user).exit_code == 0

        for content in ("longer than before", "short"):
            (project / "sub/file").write_text(content)
            assert sandbox.files.read_text("/src/sub/file") == content
        for user in ("user", "root"):
            assert succeeds(f"mkdir {user} && cp /bin/true {user}/x && chmod 6755 {user}/x && {user}/x", user)
            assert succeeds(f"chown user: {user}/x && chmod g+s {user} && mv {user}/x {user}/y", user)
            assert succeeds(f"python3 -c \"import os; os.open('{user}/z', os.O_CREAT, 0o6755)\"", user)
            made = [project / user, project / user / "y", project / user / "z"]
            assert {(owner_of(path), path.stat().st_mode & 0o7777) for path in made} == {(OWNER, 0o755)}
        assert succeeds(
            "git init -q repo && cd repo && seq 300000 >f && git add f && git fsck && git status", "user"
        )
        assert succeeds(
            "exec 3<>gone && rm gone && echo x >&3 && rm -r repo && install -m 444 /bin/sh r && touch r"
        )
        connect = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('socket')\""
        refused = ["cat up/secret", "cat abs/secret", "cat roots", "head -c1 device", connect]
        refused += ["echo x >>hard", "mknod made c 1 5", "echo x >roots"]
        assert list(filter(succeeds, refused)) == []
        assert succeeds("python3 -c \"import os; os.fchmod(os.open('closed', os.O_CREAT, 0), 0o640)\"")
        assert (project / "closed").stat().st_mode & 0o777 == 0o640
        (project / "second").hardlink_to(outside / "secret")
        os.chown(project / "second", *OWNER)
        # Debian's gVisor does not report these refusals.
        succeeds("chmod 777 hard")
        succeeds("python3 -c \"import os; f = open('second'); os.unlink(f.name); os.fchmod(f.fileno(), 7)\"")
        assert not (project / "second").exists()
        assert (outside / "secret").stat().st_mode & 0o777 == 0o644
        assert (outside / "linked").stat().st_mode & 0o777 == 0o644
        status = (server_of(project) / "status").read_text()
        assert f"Uid:\t{OWNER[0]}\t{OWNER[0]}\t{OWNER[0]}" in status
        assert succeeds("cat hard && echo new >next && mv next hard")
    assert read_tree(outside) == {"secret": "kept", "linked": "kept"}


def test_the_host_enforces_read_only_and_the_roots(server, live, project, mount_root):
    readable = write_tree(mount_root / "readable" / project.name, {"file": "hello"})
    with live(readable, "ro") as sandbox:
        assert sandbox.files.read_text("/src/file") == "hello"
        for script in ("touch /src/new", "echo x >/src/file", "rm /src/file", "chmod 777 /src/file"):
            assert "Read-only" in sandbox.run(script, user="root").stderr
        with pytest.raises(OSError, match="Read-only"):
            (server_of(readable) / "root/new").touch()
        assert "CapPrm:\t0000000000000000" in (server_of(readable) / "status").read_text()
    assert read_tree(readable) == {"file": "hello"}
    with pytest.raises(Forbidden, match="only read-only"):
        live(readable)
    server.http.post("/v1/organizations", json={"name": TENANT}).raise_for_status()
    member = {"name": "mounts", "organization": TENANT, "role": "member"}
    key = server.http.post("/v1/api-keys", json=member).json()["key"]
    own = write_tree(mount_root / "tenant/own", {"file": "theirs"})
    refused = server.cli("run", "-v", f"{project}:/src:server", "true", check=False, SPACE_API_KEY=key)
    assert f"mount_roots, for the organization {TENANT}" in refused.stderr
    assert (
        server.cli("run", "-v", f"{own}:/src:server", "cat", "/src/file", SPACE_API_KEY=key).stdout
        == "theirs"
    )
    server.http.delete(f"/v1/organizations/{TENANT}").raise_for_status()


@pytest.mark.exhaustive
def test_a_live_directory_is_in_no_snapshot_and_its_loss_costs_no_sandbox(live, project):
    with live(project) as sandbox:
        sandbox.files.write("/own", "own")
        sandbox.spawn("cd /src/sub && exec 3<file && touch /tmp/holds && sleep 1d")
        eventually(lambda: sandbox.files.exists("/tmp/holds"), "the file to be open")
        sandbox.checkpoint("before")
        with sandbox.fork()[0] as child:
            child.files.write("/src/sub/file", "the child's")
        sandbox.rollback("before")
        assert sandbox.files.read_text("/src/sub/file") == "the child's"
        sandbox.suspend()
        project.rename(away := project.with_name(f"{project.name}-away"))
        with pytest.raises(FailedPrecondition, match=r"No such file.*space start"):
            sandbox.wake()
        away.rename(project)
        sandbox.wake()
        assert len(sandbox.processes()) == 1
        sandbox.suspend()
        (project / "sub/file").unlink()
        with pytest.raises(FailedPrecondition, match=r"had open.*space start"):
            sandbox.wake()
        project.rename(away)
        with pytest.warns(RuntimeWarning, match="/src is empty"):
            sandbox.start_from_disk()
        assert sandbox.run("cat /own; ls /src; touch /src/lost").stdout == "own"
        away.rename(project)
        sandbox.stop()
        sandbox.start_from_disk()
        assert sandbox.run("ls /src").stdout == "sub\n"


@pytest.mark.exhaustive
def test_the_size_of_an_open_file_is_known_without_the_directorys_server(live, project):
    write_tree(project, {(name := f"{project.name}-held"): "hello"})
    with live(project) as sandbox:
        sandbox.spawn(f"exec 3</src/{name} && touch /tmp/holds && sleep 1d")
        eventually(lambda: sandbox.files.exists("/tmp/holds"), "the file to be open")
        os.kill(int(server_of(project).name), signal.SIGKILL)
        eventually(lambda: sandbox.run("ls /src").exit_code, "the server to be gone")
        sizes = set()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                for link in (process / "fd").iterdir():
                    with suppress(FileNotFoundError):
                        if name in str(link.readlink()):
                            sizes.add(libc.cached_size(link)[1])
        assert sizes == {len("hello")}


@pytest.mark.exhaustive
def test_a_live_directory_outlasts_the_worker(server, live, project):
    with live(project) as sandbox:
        server.kill("worker")
        eventually(lambda: server.http.get("/readyz").is_success, "the next worker")
        sandbox.run("echo later >/src/new").check()
        assert (project / "new").read_text() == "later\n"


def test_a_synced_directory_follows_commands_and_survives_a_rollback(server, create, tmp_path, monkeypatch):
    local = write_tree(tmp_path / "project", {"a": "1", "gone": "1", "caf\udce9": "1"})
    (local / "large").write_text("x" * 3_000_000)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        sandbox = create(host_mounts={"/home/user": local}, mount_user="user")
    assert "is synced both ways with /home/user, and not live" in str(notes[0].message)
    sandbox.checkpoint("before")
    write_tree(local, {"a": "2"})
    commit = RemoteDirectory.commit

    async def commit_after_rollback(self, count):
        server.cli("rollback", sandbox.id, "before")
        await commit(self, count)

    with monkeypatch.context() as patch:
        patch.setattr(RemoteDirectory, "commit", commit_after_rollback)
        with pytest.raises(Conflict, match="during the sync"):
            sandbox.sync()
    sandbox.run(
        "cat a >b; rm gone; mv large moved; sudo sh -c 'umask 77; echo >roots; rm -f .sudo*'", user="user"
    ).check()
    expected = {"a": "2", "b": "2", "caf\udce9": "1", "moved": "x" * 3_000_000, "roots": "\n"}
    assert read_tree(local) == expected
    sandbox.rollback("before")
    [report] = sandbox.sync()
    assert read_tree(local).items() >= (expected | {report.conflicts["a"]: "1"}).items()
    sandbox.files.write("/home/user/last", "work")
    sandbox.suspend()
    local.rename(away := tmp_path / "away")
    assert "was not deleted" in server.cli("rm", sandbox.id, check=False).stderr
    away.rename(local)
    server.cli("rm", sandbox.id)
    assert (local / "last").read_text() == "work"
    assert not list((tmp_path / "state/space/sync").iterdir())


def test_edits_flow_during_a_synced_run_and_an_interrupt_brings_the_work_back(server, tmp_path):
    (local := tmp_path / "project").mkdir()
    script = (
        "trap 'echo >last; exit 7' INT; echo >first; until [ -e reply ]; do sleep .2; done; echo; sleep 1d"
    )
    with server.spawn("run", "--runtime", "gvisor", "-v", ".:/src", "sh", "-c", script, cwd=local) as cli:
        eventually((local / "first").exists, "the first file")
        (local / "reply").touch()
        cli.stdout.readline()
        cli.send_signal(signal.SIGINT)
        notes = cli.communicate()[1].decode()
    assert (cli.returncode, (local / "last").exists()) == (7, True), notes
    assert "add it to the server's setting mount_roots" in notes


@pytest.mark.parametrize("how", ["sync", "live"])
def test_a_directory_with_spaces_own_records_is_not_mounted(server, tmp_path, how):
    with pytest.raises(InvalidRequest, match="where Space keeps keys or records"):
        server.client.create(host_mounts={"/src": f"{tmp_path}:{how}"})
