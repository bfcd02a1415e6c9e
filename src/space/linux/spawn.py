"""Starts a process that is in a cgroup from its first instruction."""

import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from space.linux.cgroups import Cgroup
from space.linux.commands import Argv
from space.model.errors import HostError

# On v2, moving a process takes a lock that stops every fork on the host, after a wait of milliseconds. clone3
# needs no move, but neither Python nor glibc before 2.39 offers it, and a threaded interpreter cannot call it
# safely. Perl can, is on every Debian and Ubuntu, and starts in a tenth of Python's time.
# The flags are CLONE_INTO_CGROUP and CLONE_PARENT, which makes the new process our child and not Perl's.
_CLONE = r"""
my ($report_fd, $directory) = splice @ARGV, 0, 2;
open my $report, ">&=", $report_fd or die "$!\n";
sysopen my $cgroup, $directory, 0 or print($report -$!), exit;
my $arguments = pack "Q11", 0x2_0000_8000, (0) x 9, fileno $cgroup;
my $pid = syscall 435, $arguments, length $arguments;
print($report $pid < 0 ? -$! : $pid), exit if $pid;
close $report;
exec { $ARGV[0] } @ARGV or die "cannot run $ARGV[0]: $!\n";
"""


class ChildProcess:
    """As much of `subprocess.Popen` as is needed, for a child that it did not start."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout: float) -> int:
        if self.poll() is None:
            poller = select.poll()
            poller.register(pidfd := os.pidfd_open(self.pid), select.POLLIN)
            try:
                poller.poll(timeout * 1000)
            finally:
                os.close(pidfd)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return code


Process = subprocess.Popen[bytes] | ChildProcess


def spawn(
    cgroup: Cgroup,
    argv: Argv,
    *,
    output: int,
    env: Mapping[str, str],
    cwd: Path,
    pass_fds: Sequence[int] = (),
    stdin: int = subprocess.DEVNULL,
) -> Process:
    """Starts `argv` in a new session, so that it outlives us. On v1 it joins the group just before exec."""

    def start(command: Argv, *fds: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            stdin=stdin,
            stdout=output,
            stderr=output,
            pass_fds=(*pass_fds, *fds),
            env=env,
            cwd=cwd,
            start_new_session=True,
        )

    if not cgroup.is_v2:
        return start(cgroup.joined_by(argv))
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", 0) as report:
        try:
            perl = start(["perl", "-e", _CLONE, str(writer), cgroup.paths["pids"], *argv], writer)
        finally:
            os.close(writer)
        if perl.wait():
            raise HostError(f"perl ended with code {perl.returncode} instead of starting a process")
        # Not to the pipe's end, which a child in a frozen group keeps open.
        result = int(report.read(32))
    if result < 0:
        raise OSError(-result, os.strerror(-result), str(cgroup.paths["pids"]))
    return ChildProcess(result)
