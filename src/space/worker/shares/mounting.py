"""Mounts a sandbox's host directories beside its own files, each with a server process of its own."""

import logging
import os
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from space.guest.accounts import find_account
from space.guest.protocol import CallError
from space.linux import libc
from space.linux.mounts import IdRange
from space.linux.spawn import spawn
from space.model.errors import FailedPrecondition, Forbidden, HostError
from space.model.host_mounts import HostMount
from space.model.limits import MIB
from space.settings import Settings
from space.worker.machines.slot import Slot
from space.worker.shares import directories
from space.worker.storage import overlay

_START_TIMEOUT_S = 120
_MAX_TABLE_BYTES = MIB
_FLAGS = libc.MS_NOSUID | libc.MS_NODEV | libc.MS_NOATIME

logger = logging.getLogger(__name__)


def names(mounts: Sequence[HostMount]) -> list[str]:
    """Returns the names of the directories that `mount_all` makes."""
    return [f"host{index}" for index in range(len(mounts))]


def mount_all(settings: Settings, slot: Slot, mounts: Sequence[HostMount], at: Path, user: str) -> None:
    """Runs in the namespace of `overlay.mounted`. `user` is the template's.

    A directory that is gone, or no longer allowed, is empty and read-only, so the guest can still boot.
    """
    for name, mount in zip(names(mounts), mounts, strict=True):
        (point := at / name).mkdir()
        with ExitStack() as stack:
            try:
                directory = stack.enter_context(directories.opened(settings, mount))
            except (Forbidden, FailedPrecondition) as error:
                logger.warning("%s", error.message)
                libc.mount("empty", point, "tmpfs", _FLAGS | libc.MS_RDONLY, "mode=755")
                continue
            tree = libc.confined_tree(directory, is_read_only=mount.is_read_only)
            stack.callback(os.close, tree)
            device = os.open(directories.FUSE_DEVICE, os.O_RDWR)
            stack.callback(os.close, device)
            options = f"fd={device},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other"
            libc.mount("host", point, "fuse", _FLAGS | (libc.MS_RDONLY if mount.is_read_only else 0), options)
            ids = overlay.id_ranges(slot.uid)
            _start_server(
                slot, device, tree, [_outside(ids, each) for each in _ids_of(at, mount.user or user)]
            )


def _start_server(slot: Slot, device: int, tree: int, owner: list[int]) -> None:
    """It runs in the sandbox's cgroup, so it counts against the sandbox, ends with it, and outlives us."""
    arguments = map(str, (device, tree, *owner))
    console = slot.console.open()
    try:
        starter = spawn(
            slot.cgroup,
            [sys.executable, "-P", "-S", "-m", "space.worker.shares.server", *arguments],
            output=console,
            env={"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            cwd=Path("/"),
            pass_fds=(device, tree),
        )
    finally:
        os.close(console)
    try:
        code = starter.wait(_START_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        starter.kill()
        code = starter.wait(_START_TIMEOUT_S)
    if code:
        raise HostError(f"the server of a host directory ended with code {code} instead of starting")


def _ids_of(at: Path, user: str) -> tuple[int, int]:
    """Looks the user up in copies of the guest's tables, which could be links, or of any size."""
    (copies := at / "etc").mkdir(exist_ok=True)
    for name in ("passwd", "group"):
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, etc := os.open(at / "root/etc", os.O_PATH | os.O_NOFOLLOW))
            stack.callback(os.close, fd := os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=etc))
            (copies / name).write_bytes(os.read(fd, _MAX_TABLE_BYTES))
    with suppress(CallError, ValueError):
        account = find_account(user, copies)
        return account.uid, account.gid
    return 0, 0


def _outside(ranges: list[IdRange], inside: int) -> int:
    found = (ids.outside + inside - ids.inside for ids in ranges if 0 <= inside - ids.inside < ids.size)
    return next(found, ranges[0].outside)
