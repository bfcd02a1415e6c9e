"""The user namespace of a rootless server. It has one id: root inside, and the user outside."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from space.installation import is_rootless
from space.linux import libc
from space.linux.processes import ProcessId
from space.model.errors import HostError

# Each switch, the value at which it forbids a namespace, and one that allows it.
_SWITCHES = (
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("user.max_user_namespaces", "0", "15000"),
)
_OWN = Path("/proc/self/ns/user")


def enter(members: Iterable[ProcessId]) -> None:
    """Moves this process, which must have one thread, to the namespace of `members`, or else to a new one.

    Only there could a new worker reach the networks of the machines that an earlier one has left.
    """
    if not any(map(_join, members)):
        _create()
    is_rootless.cache_clear()


def refusal(reason: str, sysctl_dir: Path = Path("/proc/sys")) -> HostError:
    message = "a server without root needs user namespaces, which this host refuses"
    for name, forbids, allows in _SWITCHES:
        with suppress(OSError):
            if (sysctl_dir / name.replace(".", "/")).read_text().strip() == forbids:
                return HostError(f"{message}; ask its administrator to run: sudo sysctl {name}={allows}")
    return HostError(f"{message} ({reason}); ask its administrator to allow them, or use sudo")


def _join(member: ProcessId) -> bool:
    with suppress(OSError), Path(f"/proc/{member.pid}/ns/user").open() as namespace:
        if member.is_alive():  # Asked after opening, so the namespace is that process's.
            if not os.path.samestat(os.fstat(namespace.fileno()), _OWN.stat()):
                libc.setns(namespace.fileno(), libc.CLONE_NEWUSER)
            return True
    return False


def _create() -> None:
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    try:
        libc.unshare(libc.CLONE_NEWUSER)
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    except OSError as error:
        raise refusal(error.strerror or "") from None
