"""sudo for a kernel that ignores setuid bits.

The caller hands its arguments and streams to the agent. For a user whom sudoers lets run anything with no
password, the agent runs the template's own sudo on them, as root. Narrower rules are refused: sudo asks root
for no password, so it could not be trusted to apply them.
"""

import getopt
import json
import os
import re
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from space.guest.accounts import Account, find_account
from space.guest.kernels.interface import CGROUPS
from space.guest.protocol import SUDO_SOCKET

_REAL_SUDO = "/usr/bin/sudo"
_RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_CREDENTIALS = struct.Struct("iII")
_MAX_FILES = 4096
_MAX_REQUEST_BYTES = 8 * 1024 * 1024


def call() -> int:
    if os.geteuid() == 0:
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
            signal.signal(ignored, signal.SIG_DFL)
        _limit_files()
        os.execv(_REAL_SUDO, ["sudo", *sys.argv[1:]])
    request = {"arguments": sys.argv[1:], "env": dict(os.environ), "umask": os.umask(0)}
    credentials = _CREDENTIALS.pack(os.getpid(), os.getuid(), os.getgid())
    fds = struct.pack("4i", 0, 1, 2, os.open("." if os.access(".", os.X_OK) else "/", os.O_PATH))
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(SUDO_SOCKET)
        agent.recv(1)
        # The kernel vouches for the credentials. SO_PEERCRED would not do: gVisor answers with the asker's.
        attached = [
            (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials),
            (socket.SOL_SOCKET, socket.SCM_RIGHTS, fds),
        ]
        agent.sendmsg([b"\0"], attached)
        agent.sendall(json.dumps(request).encode() + b"\n")
        agent.recv(1)
        for number in _RELAYED:
            signal.signal(number, lambda number, _: agent.send(bytes([number])))
        return (agent.recv(1) or b"\1")[0]


def serve(caller: socket.socket) -> int:
    caller.setblocking(True)
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    caller.send(b"\0")
    attached = {kind: data for _, kind, data in caller.recvmsg(1, 256)[1]}
    pid, uid, _ = _CREDENTIALS.unpack(attached[socket.SCM_CREDENTIALS])
    stdin, stdout, stderr, cwd = struct.unpack("4i", attached[socket.SCM_RIGHTS])
    _join_groups_of(pid)
    request = json.loads(caller.makefile("rb").readline(_MAX_REQUEST_BYTES))
    caller.send(b"\0")
    _limit_files()
    account = find_account(str(uid))
    user = account.name
    if not _may_run_anything(user):
        os.write(
            stderr, f"sudo: under gVisor this needs the rule `{user} ALL=(ALL) NOPASSWD: ALL`\n".encode()
        )
        return 1
    os.fchdir(cwd)
    # As for any setuid program, the caller's variables must not control the loader.
    env = {name: value for name, value in request["env"].items() if not name.startswith("LD_")}
    ended, alive = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: os.write(alive, b"\0"))
    with subprocess.Popen(
        [_REAL_SUDO, *_with_caller_variables(account, request["arguments"])],
        env=env,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        umask=request["umask"],
        start_new_session=True,
    ) as sudo:
        for fd in (stdin, stdout, stderr):
            os.close(fd)
        while sudo.poll() is None:
            if ended in select.select([caller.fileno(), ended], [], [])[0]:
                os.read(ended, 1)
            elif number := caller.recv(1):
                sudo.send_signal(number[0])
            else:
                os.killpg(sudo.pid, signal.SIGKILL)  # The caller has been killed.
                break
    return sudo.returncode if sudo.returncode >= 0 else 128 - sudo.returncode


def _limit_files() -> None:
    """sudo closes every descriptor up to the hard limit, which takes a second at ours."""
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MAX_FILES, _MAX_FILES))


def _with_caller_variables(account: Account, arguments: list[str]) -> list[str]:
    """Adds the SUDO_* variables. sudo would name root as its caller, and git, for one, relies on them."""
    try:
        options, command = getopt.getopt(
            arguments, "EHnu:g:", ["preserve-env", "set-home", "user=", "group="]
        )
    except getopt.GetoptError:
        return arguments
    caller = [f"SUDO_USER={account.name}", f"SUDO_UID={account.uid}", f"SUDO_GID={account.gid}"]
    given = [word for option, value in options for word in (option, value) if word]
    return [*given, *caller, *command] if command else arguments


def _join_groups_of(pid: int) -> None:
    """Joins the caller's cgroups, to count as part of its command and be killed with it."""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if group != "/":
            Path(f"{CGROUPS}/{controller}{group}/cgroup.procs").write_text("0")


def _may_run_anything(user: str) -> bool:
    listed = subprocess.run(
        [_REAL_SUDO, "-n", "-l", "-U", user], env={}, stdin=subprocess.DEVNULL, capture_output=True
    )
    # In sudoers, the last rule that matches wins.
    return bool(re.search(rb"\n +\((ALL|root)( : \w+)?\) NOPASSWD: ALL\n$", listed.stdout))


if __name__ == "__main__":
    if "SPACE_SUDO_SERVE" not in os.environ:
        sys.exit(call())
    with socket.socket(fileno=0) as connection, suppress(ConnectionError):
        connection.send(bytes([serve(connection)]))
