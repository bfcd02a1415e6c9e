"""The cluster's machines: each is a script that is process 1 of its own namespaces, in cgroups of its own."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from space.linux.commands import run
from tests.harness.waiting import eventually

_PREFIX = "kubernetes-lab"


def own_cgroups():
    """Ours in each hierarchy; nothing on a host that has only v2."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return [
        Path("/sys/fs/cgroup", controllers.removeprefix("name=") or "unified", path.lstrip("/"))
        for _, controllers, path in (entries if len(entries) > 1 else [])
    ]


@contextmanager
def member(script, directory, network, env):
    """The pid of its first process."""
    _remove_abandoned()
    groups = [parent / f"{_PREFIX}-{os.getpid()}-{directory.name}" for parent in own_cgroups()]
    try:
        for group in groups:
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):  # A new cpuset is empty, and admits no process.
                if (group / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        join = "".join(f"echo $$ >'{group}/cgroup.procs'; " for group in groups)
        argv = ["sh", "-ec", f'{join}exec "$@"', "sh", "setpriv", "--pdeathsig=KILL", "unshare"]
        argv += ["--mount", "--uts", "--ipc", "--cgroup", "--pid", "--kill-child", "--mount-proc"]
        with network.entered(), (directory / "init.log").open("w") as log:
            process = subprocess.Popen(
                [*argv, "bash", Path(__file__).with_name(script)],
                cwd=directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            children = ["pgrep", "--parent", str(process.pid)]
            yield int(eventually(lambda: subprocess.run(children, capture_output=True).stdout, script))
        finally:
            process.kill()
            process.wait()
    finally:
        eventually(lambda: _remove(groups), f"the processes of {directory.name} to end")
        # Mounts went with the namespace, and the kernel frees their loop devices soon after.
        for disk in directory.glob("lib/space/*.btrfs"):
            eventually(lambda disk=disk: _detach(disk), f"the loop device of {disk}")


def _remove(groups):
    """Whether they are gone."""
    below = [Path(path) for group in groups for path, _, _ in os.walk(group, topdown=False)]
    for group in below:
        with suppress(OSError):
            for pid in (group / "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            if (state := group / "freezer.state").exists():  # A frozen process outlives even SIGKILL.
                state.write_text("THAWED")
            group.rmdir()
    return not any(group.exists() for group in groups)


def _remove_abandoned():
    """Those of a test process that was killed."""
    found = [group for parent in own_cgroups() for group in parent.glob(f"{_PREFIX}-*")]
    _remove([group for group in found if not Path("/proc", group.name.split("-")[2]).exists()])


def _detach(disk):
    devices = run(["losetup", "--noheadings", "--output=NAME", "--associated", disk]).decode().split()
    for device in devices:
        subprocess.run(["losetup", "--detach", device], capture_output=True)
    return not devices
