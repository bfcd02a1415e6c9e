"""Command lines that run a program in a root of its own, through bubblewrap."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Self

from space.installation import is_rootless
from space.linux import commands, libc
from space.linux.commands import Argv
from space.model.errors import HostError

NOBODY = 65_534
"""The user, and the group, that own nothing."""

_HOST_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib64")


class Jail:
    """Builds a bubblewrap command line, starting from an empty, read-only root."""

    def __init__(self) -> None:
        self._options: list[str | Path] = []
        self._directories = {PurePosixPath("/")}

    def read(self, source: Path, target: str | Path | None = None) -> Self:
        return self._mount("--ro-bind", source, target or source)

    def write(self, source: Path, target: str | Path | None = None) -> Self:
        return self._mount("--bind", source, target or source)

    def device(self, source: Path, target: str | Path | None = None) -> Self:
        return self._mount("--dev-bind", source, target or source)

    def tree(self, root: Path) -> Self:
        """Mounts each entry of `root` at the top of the jail."""
        return self._mirror(root.iterdir())

    def host_programs(self) -> Self:
        self._mirror(path for name in _HOST_PROGRAMS if (path := Path(name)).exists())
        return self.options("--dev", "/dev")

    def host_python(self) -> Self:
        """Adds this process's interpreter, where `host_programs` does not have it."""
        visible = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve()}
        for path in sorted(visible):
            if {Path("/usr"), *visible}.isdisjoint(path.parents):
                self.read(path)
        return self

    def scratch(self, target: str) -> Self:
        return self.options("--perms", "1777", "--tmpfs", target)

    def own_processes(self) -> Self:
        """Runs the program as process 1 of its own PID namespace."""
        return self.options("--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts")

    def options(self, *options: str | Path) -> Self:
        self._options += options
        return self

    def command(self, argv: Argv, *, info_fd: int | None = None) -> list[str | Path]:
        """bubblewrap writes the program's pid to `info_fd`, as JSON."""
        info = [] if info_fd is None else ["--info-fd", str(info_fd)]
        return [*_bubblewrap(), *info, *self._options, "--remount-ro", "/", "--chdir", "/", "--", *argv]

    def _mirror(self, entries: Iterable[Path]) -> Self:
        for entry in sorted(entries):
            if entry.is_symlink():
                self.options("--symlink", entry.readlink(), f"/{entry.name}")
            else:
                self.read(entry, f"/{entry.name}")
        return self

    def _mount(self, option: str, source: Path, target: str | Path) -> Self:
        # Left to itself, bubblewrap makes parents that only root can enter.
        for parent in reversed(PurePosixPath(target).parents):
            if parent not in self._directories:
                self._directories.add(parent)
                self.options("--dir", str(parent))
        return self.options(option, source, target)


def _bubblewrap() -> list[str]:
    """Starts bwrap through the dynamic loader, so that it keeps the AppArmor label of its caller, root.

    Ubuntu attaches a profile to the path of bwrap that denies every capability to what bwrap starts. It is
    there to keep capabilities from unprivileged users' namespaces, but it also stops root from changing user.
    """
    if not (program := commands.find("bwrap")):
        raise HostError("bwrap is not installed", hint="Run `space setup`.")
    return [libc.loader(), program]


def allowing_devices(directory: Path, argv: Argv) -> Argv:
    """Runs `argv` where device nodes in `directory` work, even if its filesystem is mounted nodev."""
    if not os.statvfs(directory).f_flag & os.ST_NODEV:
        return argv
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,dev "$0" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, directory, *argv]


def as_user(uid: int, gid: int, argv: Argv) -> list[str | Path]:
    """Runs `argv` with no capabilities and no way to regain any. A rootless server has no other user."""
    identity = [] if is_rootless() else [f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
    no_privileges = ["--inh-caps=-all", "--bounding-set=-all", "--no-new-privs"]
    return ["/usr/bin/setpriv", *identity, *no_privileges, "--", *argv]
