"""The shell that sshd starts. It restores the variables that sshd has dropped, and runs the image's shell."""

import os
import signal
import sys
from collections.abc import Mapping

from space.guest.ssh import ROOT, STATE_VARIABLE, account_variables

_SHELLS = ("/bin/bash", "/bin/sh", "/.space/bin/busybox")
_FROM_SSHD = ("TERM", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY")


def variables(saved: bytes, from_sshd: Mapping[str, str], command: str) -> dict[str, str]:
    entries = (os.fsdecode(entry).partition("=") for entry in saved.split(b"\0") if entry)
    env = {name: value for name, _, value in entries}
    env |= {name: from_sshd[name] for name in _FROM_SSHD if name in from_sshd}
    if command.startswith(("rsync ", "scp ")):  # For an image that lacks them.
        env["PATH"] = f"{env['PATH']}:{ROOT}/bin"
        env |= account_variables(from_sshd[STATE_VARIABLE])
    return env


def main(arguments: list[str]) -> None:
    """The arguments are `-c COMMAND`, or none for a login."""
    with open(f"{os.environ[STATE_VARIABLE]}/environ", "rb") as file:  # noqa: PTH123
        env = variables(file.read(), os.environ, arguments[1] if arguments else "")
    shell = next(path for path in _SHELLS if os.access(path, os.X_OK))
    name = "bash" if shell == _SHELLS[0] else "sh"
    if shell != _SHELLS[-1]:
        env.setdefault("SHELL", shell)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the shell would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(shell, [name, *(arguments or ["-l"])], env)


if __name__ == "__main__":
    main(sys.argv[1:])
