"""Starting a process in a group of cgroup v2. A host on v1 has that tree too, with no controllers."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from space.linux import commands
from space.linux.cgroups import Cgroup
from space.linux.spawn import spawn
from tests.harness import host


@pytest.fixture
def cgroup(requires_root):
    mounted = (
        commands.run(["findmnt", "--noheadings", "--types=cgroup2", "--output=TARGET"]).decode().split()[0]
    )
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    (path := Path(mounted, own, f"spawn-{os.getpid()}")).mkdir()
    yield (group := Cgroup(is_v2=True, paths={"pids": path}))
    group.destroy()


def start(cgroup, tmp_path, *argv, **options):
    with (tmp_path / "output").open("wb") as output:
        return spawn(
            cgroup, argv, output=output.fileno(), env={"PATH": commands.PATH}, cwd=tmp_path, **options
        )


def test_it_is_in_the_group_before_it_has_run_and_is_our_child(cgroup, tmp_path):
    cgroup.freeze()
    child = start(cgroup, tmp_path, "sh", "-c", "touch ran; exit 7")
    assert cgroup.pids() == {child.pid}
    # Only a process that was born there can have been frozen before its exec.
    assert (host.status(child.pid)["Name"], host.status(child.pid)["PPid"]) == (["perl"], [str(os.getpid())])
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0.01)
    cgroup.thaw()
    assert child.wait(240) == 7
    assert (tmp_path / "ran").exists()


def test_it_gets_its_arguments_and_only_the_descriptors_that_were_passed(cgroup, tmp_path):
    arguments = ["-e", "a b", "$HOME;", "", "é"]
    with (tmp_path / "passed").open("w") as passed:
        script = 'printf "%s\\n" "$@"; ls /proc/$$/fd; :'
        child = start(cgroup, tmp_path, "sh", "-c", script, "sh", *arguments, pass_fds=[passed.fileno()])
        descriptors = sorted(map(str, (0, 1, 2, passed.fileno())))
    assert child.wait(240) == 0
    assert (tmp_path / "output").read_text().splitlines() == arguments + descriptors


def test_it_can_be_killed(cgroup, tmp_path):
    child = start(cgroup, tmp_path, "sleep", "999")
    assert child.poll() is None
    child.kill()
    assert child.wait(240) == -signal.SIGKILL


def test_the_kernels_refusal_is_raised(cgroup, tmp_path):
    with pytest.raises(FileNotFoundError):
        start(cgroup.child("missing"), tmp_path, "true")
    with pytest.raises(OSError, match="Bad file descriptor"):
        start(Cgroup(is_v2=True, paths={"pids": tmp_path}), tmp_path, "true")
