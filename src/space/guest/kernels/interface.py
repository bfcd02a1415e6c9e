"""What the agent needs of the kernel beneath it."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Protocol

CGROUPS = Path("/sys/fs/cgroup")
KILL_WAIT_S = 10

_group_numbers = count()


class Group(Protocol):
    """One command and all its descendants, even those that left its session."""

    name: str

    def enter(self) -> None:
        """Moves this process into the group."""

    def leave(self) -> None:
        """Moves this process back out of the group, to where the agent is. It can then `enter` again."""

    def spawn_in(self, spawn: Callable[[], int]) -> int:
        """Enters the group while it calls `spawn`, so that the child starts there. Returns the pid."""

    def adopt(self, pid: int) -> None:
        """Moves a process here from another command's group. Its children stay there."""

    def members(self) -> list[int]:
        """Returns the pids. A group that has been released has none."""

    def wake(self) -> None:
        """Continues every process, whether it was paused or has been stopped by a signal."""

    async def kill(self) -> None:
        """Kills the processes and waits until they are gone, so that their ports and locks are free."""

    def set_paused(self, is_paused: bool) -> None:
        """Stops or continues every process."""

    def notify_resize(self) -> None:
        """Tells the processes that their terminal has been resized."""

    def ran_out_of_memory(self) -> bool: ...

    def release(self) -> None: ...


class GuestKernel(Protocol):
    """Keeps the commands, all together, from taking the memory and processes that the agent needs."""

    writes_in_order: bool
    """Whether a file's new data always reaches the disk before a later rename does."""

    agent_may_enter_groups: bool
    """Whether the agent itself can safely call `Group.spawn_in`."""
    launcher_pids: set[int]
    """The launchers. One may be in a command's group for a moment, but is no part of the command."""

    def new_group(self) -> Group: ...

    def group(self, name: str) -> Group: ...

    def expect_work(self) -> None:
        """Announces that a process is about to enter a group that it has been in before."""

    def note_restore(self) -> None:
        """Announces that the guest has just been restored from a snapshot."""

    def on_low_memory(self, release: Callable[[], None]) -> None:
        """Has `release` called while memory is short, if the agent's share is not set aside."""

    def groups(self) -> Sequence[Group]: ...

    def is_empty(self) -> bool:
        """Whether every command has ended, and all its descendants."""

    def can_save_network(self) -> bool:
        """Whether a snapshot would have the guest's network devices."""

    async def freeze(self) -> None:
        """Stops commands from running between a restore and `thaw`, on another clone's entropy and time."""

    def thaw(self) -> None: ...

    def reseed(self, entropy: bytes) -> None: ...

    def set_clock(self, now_ns: int, tolerance_ns: int = 0) -> None: ...


def write_setting(path: str, value: bytes) -> None:
    """Takes three system calls, where `open` makes several more."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, value)
    finally:
        os.close(fd)


def make_group(parent: Path, mode: int) -> Path:
    while True:
        with suppress(FileExistsError):  # An earlier agent has left it, or root has made it.
            (path := parent / str(next(_group_numbers))).mkdir(mode)
            return path


def own_members_of(group: Path) -> list[int]:
    return [int(pid) for pid in (group / "cgroup.procs").read_bytes().split()]


def members_of(group: Path) -> list[int]:
    """Includes those of the groups below it, where containers are."""
    members = own_members_of(group)
    if group.stat().st_nlink > 2:
        with os.scandir(group) as entries:
            for below in filter(os.DirEntry.is_dir, entries):
                with suppress(OSError):  # It has just been removed.
                    members += members_of(Path(below))
    return members


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def memory_bytes(field: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
