"""Unpacks a volume's tar on the host. A guest wrote it, so this process parses none of it."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from space.guest.fs import members
from space.images import volume_unpacker
from space.linux.commands import PATH
from space.linux.jail import Jail
from space.model.errors import FailedPrecondition, HostError
from space.model.limits import MIB
from space.model.text import printable

_MAX_MEMORY_BYTES = 1024 * MIB
_CHECK_EVERY_S = 0.25
_START = "import sys; sys.path.insert(0, '/code'); from volume_unpacker import main; main()"
_FOR_FILES = ("chown", "dac_override", "fowner", "fsetid", "mknod")
_FOR_ATTRIBUTES = ("dac_override", "fowner", "fsetid")
_FOR_NAMESPACE = {"trusted": ("sys_admin",), "security": ("sys_admin", "setfcap")}


@dataclass(frozen=True)
class Report:
    has_devices_or_pipes: bool = False
    highest_id: int = 0
    """Of the users and groups that own its files."""
    namespaces: tuple[str, ...] = ()
    """Of its extended attributes."""
    lacks_attribute_list: bool = False
    """Whether its files left no room for `members.ATTRIBUTE_LIST`."""
    error: str | None = None
    errno: int | None = None


def unpack(name: str, tar: Path, tree: Path, timeout_s: float, check: Callable[[], None]) -> Report:
    """Fills `tree`, an empty filesystem that is mounted nodev. `check` is called often, and may raise.

    Some attributes need CAP_SYS_ADMIN. A second process sets those, so the tar's parser never has it.
    """
    deadline = time.monotonic() + timeout_s

    def run(step: str, capabilities: Iterable[str], stdin: Path, listing: Path) -> Report:
        with (
            stdin.open("rb") as source,
            subprocess.Popen(
                _command(step, tree, listing, capabilities),
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={"PATH": PATH, "LC_ALL": "C.UTF-8"},
                start_new_session=True,
            ) as process,
        ):
            try:
                while time.monotonic() < deadline:
                    check()
                    with suppress(subprocess.TimeoutExpired):
                        return _checked_report(name, *process.communicate(timeout=_CHECK_EVERY_S))
            finally:
                if process.returncode is None:  # All of it, or a jail that is still starting waits for ever.
                    os.killpg(process.pid, signal.SIGKILL)
        raise FailedPrecondition(f"unpacking volume {name} took longer than the limit of {timeout_s:g} s")

    with tempfile.NamedTemporaryFile(dir=tar.parent) as listing:
        report = run("unpack", _FOR_FILES, tar, Path(listing.name))
        if not report.namespaces:
            return report
        needed = (each for namespace in report.namespaces for each in _FOR_NAMESPACE.get(namespace, ()))
        second = run("set_attributes", [*_FOR_ATTRIBUTES, *needed], Path(os.devnull), Path(listing.name))
    return replace(report, lacks_attribute_list=second.lacks_attribute_list)


def _command(step: str, tree: Path, listing: Path, capabilities: Iterable[str]) -> list[str | Path]:
    jail = Jail().host_programs().host_python().own_processes()
    jail.options("--unshare-net", "--die-with-parent").write(tree, "/tree").write(listing, "/listing")
    jail.read(Path(volume_unpacker.__file__), "/code/volume_unpacker.py")
    jail.read(Path(members.__file__), "/code/space/guest/fs/members.py")
    # It stays root, which gets its bounding set and nothing else.
    bounds = ",+".join(["-all", *capabilities])
    privileges = ["/usr/bin/setpriv", "--inh-caps=-all", f"--bounding-set={bounds}", "--no-new-privs", "--"]
    limits = ["prlimit", f"--as={_MAX_MEMORY_BYTES}", "--core=0", "--"]
    python = [str(Path(sys.executable).resolve()), "-I", "-S", "-B", "-Xutf8", "-c", _START]
    return jail.command([*limits, *privileges, *python, step, "/tree", "/listing"])


def _checked_report(name: str, output: bytes, log: bytes) -> Report:
    try:
        report = TypeAdapter(Report).validate_json(output)
    except ValueError:
        last_line = log.decode(errors="replace").strip().rpartition("\n")[2]
        raise HostError(f"the unpacker of volume {name} failed: {printable(last_line)}") from None
    if report.error is None:
        return report
    if report.errno == errno.ENOSPC:
        raise FailedPrecondition(f"the files of volume {name} do not fit; make it larger")
    if report.errno in (errno.EIO, errno.EROFS):
        raise HostError(f"cannot write volume {name} to the host's disk: {printable(report.error)}")
    raise FailedPrecondition(f"the last save of volume {name} cannot be unpacked: {printable(report.error)}")
