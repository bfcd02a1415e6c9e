"""What the agent needs of the kernel beneath it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

CGROUPS = Path("/sys/fs/cgroup")
KILL_WAIT_S = 10


class Group(Protocol):
    """One command and all its descendants, even those that left its session."""

    def enter(self) -> None:
        """Called after a fork, where every page touched is a page copied."""

    def surround(self, spawn: Callable[[], int]) -> int | None:
        """The pid from `spawn`, whose child is born in the group. None where that cannot be done."""

    async def kill(self) -> None:
        """Returns once they are gone, so that their ports and locks are free."""

    def hold(self, is_held: bool) -> None:
        """Stops them all where they are, or lets them go on."""

    def notice_resize(self) -> None:
        """Called when their terminal has changed its size."""

    def ran_out_of_memory(self) -> bool: ...

    def release(self) -> None: ...


class GuestKernel(Protocol):
    """It keeps the commands, all together, from taking the memory and processes that the agent needs."""

    def new_group(self) -> Group: ...

    def groups(self) -> Sequence[Group]: ...

    def is_vacant(self) -> bool:
        """Whether every command has ended, and all its descendants."""

    async def freeze(self) -> None:
        """So that no command runs between a restore and `thaw`, on another clone's entropy and time."""

    def thaw(self) -> None: ...

    def reseed(self, entropy: bytes) -> None: ...

    def set_clock(self, now_ns: int, tolerance_ns: int = 0) -> None: ...


def memory_bytes(field: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
