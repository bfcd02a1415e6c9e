"""What a server without root has in place of cgroups. It finds, measures and kills, and can limit nothing."""

import os
import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from space.linux import files, hardware
from space.linux.cgroups import Cgroup, CgroupLimits
from space.linux.commands import Argv
from space.linux.processes import ProcessId, boot_id
from space.model.limits import MIB
from space.model.memory import host_reserve_mib
from space.model.runtimes import max_overrun_mib

_LEADER, _SHARE_BYTES, _MAX_BYTES = "leader", "share-bytes", "max-bytes"


class _Status(NamedTuple):
    pid: int
    is_zombie: bool
    parent: int
    session: int
    start_ticks: int

    @classmethod
    def parse(cls, line: bytes) -> Self:
        fields = line.rpartition(b")")[2].split()
        return cls(int(line.split()[0]), fields[0] == b"Z", int(fields[1]), int(fields[3]), int(fields[19]))


@dataclass(frozen=True)
class ProcessGroup(Cgroup):
    """A session and all its descendants, recorded in a directory.

    Nothing can leave it, provided that the session's leader starts a jail with a PID namespace of its own.
    """

    _memory_holders: list[ProcessId] = field(default_factory=list, init=False, compare=False)
    _measured: dict[str, Cgroup] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def under(cls, directory: Path) -> Self:
        """Returns the top group. Records of an earlier boot would name other processes."""
        return cls(False, {"pids": directory / boot_id()})

    @property
    def parent(self) -> "ProcessGroup":
        return ProcessGroup(False, {"pids": self._directory.parent})

    def exists(self) -> bool:
        return self._directory.exists()

    def create(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)

    def joined_by(self, argv: Argv) -> list[str | Path]:
        """The command must start a session."""
        record = shlex.quote(str(self._directory / _LEADER))
        return [
            "/bin/sh",
            "-ec",
            f'read -r own </proc/$$/stat; echo "$own" >{record}; exec "$@"',
            "sh",
            *argv,
        ]

    def leaders(self) -> list[ProcessId]:
        """Returns the first process of each group below it, alive or not."""
        found = map(_read_status, self._directory.glob(f"*/{_LEADER}"))
        return [ProcessId(each.pid, each.start_ticks, boot_id()) for each in found if each]

    def pids(self) -> set[int]:
        if not (leader := _read_status(self._directory / _LEADER)):
            return set()
        children, pending = defaultdict(list), []
        for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 - Faster.
            if status := _read_status(f"/proc/{name}/stat"):
                if status.pid == leader.pid and status.start_ticks != leader.start_ticks:
                    return set()  # The kernel reuses a pid only once its session is empty.
                children[status.parent].append(status)
                if status.session == leader.pid and _shares_user_namespace(status.pid):
                    pending.append(status)
        for status in pending:
            pending += children.pop(status.pid, [])
        return {status.pid for status in pending if not status.is_zombie}

    def limit(self, limits: CgroupLimits) -> None:
        """Records how much memory is too much, with the room that a hog needs until its agent kills it."""
        max_bytes = limits.memory_bytes + max_overrun_mib(limits.memory_bytes // MIB) * MIB
        for name, size in ((_SHARE_BYTES, limits.memory_bytes), (_MAX_BYTES, max_bytes)):
            files.write_atomically(self._directory / name, b"%d" % size, durable=False)

    def ran_out_of_memory(self) -> bool:
        """It gets no room past its share from a host that has none to spare."""
        with suppress(FileNotFoundError):
            limit = _MAX_BYTES if _host_has_room() else _SHARE_BYTES
            return self.held_bytes() > int((self._directory / limit).read_bytes())
        return False

    def held_bytes(self) -> int:
        """The heaps and the memory files of the processes that have such files, as gVisor's kernel does."""
        if not any(holder.is_alive() for holder in self._memory_holders):
            self._memory_holders.clear()
            for pid in self.pids():
                with suppress(OSError):
                    if Path(f"/proc/{pid}/cmdline").read_bytes() and _memory_file_bytes(pid):
                        self._memory_holders.append(ProcessId.of(pid))
        return sum(_heap_bytes(each.pid) + _memory_file_bytes(each.pid) for each in self._memory_holders)

    def unreclaimable_bytes(self) -> int:
        # The children are kept, since each reads all of /proc to find its memory's holders.
        children = {child.name: self._measured.get(child.name, child) for child in self.children()}
        self._measured.clear()
        self._measured.update(children)
        return self.held_bytes() + sum(child.held_bytes() for child in children.values())

    def memory_limits(self) -> list[tuple[Cgroup, int]]:
        return []

    def stall_limit_bytes(self) -> int:
        return 0

    def dirty_bytes(self) -> int:
        return 0

    def kill_at_limit(self) -> None:
        return

    @property
    def _directory(self) -> Path:
        return self.paths["pids"]

    def _write(self, name: str, value: object) -> None:
        raise FileNotFoundError(f"without cgroups there is no {name}")

    def _remove(self) -> bool:
        if self.pids():
            return False
        files.remove(self._directory)
        return True


def _host_has_room() -> bool:
    return hardware.memory_mib("MemAvailable") > host_reserve_mib(hardware.memory_mib("MemTotal")) // 2


def _read_status(path: Path | str) -> _Status | None:
    """Returns None if the process is gone, or its record is not written yet."""
    with suppress(OSError, IndexError), open(path, "rb", 0) as file:  # noqa: PTH123 - Faster.
        return _Status.parse(file.read())
    return None


def _shares_user_namespace(pid: int) -> bool:
    """Tells our session from a later one of the same id, whose leader has ended too."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/user").samefile("/proc/self/ns/user")
    return False


def _memory_file_bytes(pid: int) -> int:
    blocks = {}
    with suppress(OSError):  # The process has ended.
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if str(link.readlink()).startswith("/memfd:"):
                    status = link.stat()
                    blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512


def _heap_bytes(pid: int) -> int:
    with suppress(OSError):
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0
