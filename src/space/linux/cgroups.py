"""Control groups, the same on v1 and v2."""

import errno
import os
import shlex
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from space.linux.commands import Argv
from space.model.errors import HostError

_CONTROLLERS = ("memory", "cpu", "pids")
_CPU_PERIOD_US = 100_000
_EMPTY_WITHIN_S = 30
_KILL_EVERY_S = 0.005
_MIN_THROTTLED_BYTES = 128 * 2**20


@dataclass(frozen=True)
class CgroupLimits:
    memory_bytes: int
    cpus: float
    pids: int


@dataclass(frozen=True)
class Cgroup:
    is_v2: bool
    paths: dict[str, Path]
    """Its directory for each controller. On v2 they are all one."""
    others: list[Path] = field(default_factory=list)
    """Where its members go in v1's other hierarchies, through any of which a container's end could kill."""

    @classmethod
    def parent_for_us(cls) -> Self:
        """Without a scope: on v1 our own group; on v2, where only leaves hold processes, the top."""
        top = cls.top()
        return top if top.is_v2 else replace(cls.of_process(os.getpid()), others=[])

    @classmethod
    def top(cls) -> Self:
        return cls._of({name: point for name, (_, point) in _mounts().items()})

    @classmethod
    def of_process(cls, pid: int) -> Self:
        mounts = _mounts()
        lines = (line.split(":", 2) for line in _lines(Path(f"/proc/{pid}/cgroup")))
        own = {name: Path(path) for _, names, path in lines for name in names.split(",")}
        return cls._of(
            {
                name: point / own[name].relative_to(root)
                for name, (root, point) in mounts.items()
                if name in own and own[name].is_relative_to(root)
            }
        )

    @classmethod
    def _of(cls, directories: dict[str, Path]) -> Self:
        if set(_CONTROLLERS) <= directories.keys():
            paths = {name: directories[name] for name in (*_CONTROLLERS, "freezer") if name in directories}
            return cls(False, paths, sorted(set(directories.values()) - set(paths.values())))
        if "" in directories and set(_CONTROLLERS) <= set(
            (directories[""] / "cgroup.controllers").read_text().split()
        ):
            return cls(is_v2=True, paths=dict.fromkeys(_CONTROLLERS, directories[""]))
        raise HostError("the cgroup controllers memory, cpu and pids are not all mounted")

    @property
    def parent(self) -> "Cgroup":
        paths = {controller: path.parent for controller, path in self.paths.items()}
        above = (path.parent if (path.parent / "cgroup.procs").exists() else path for path in self.others)
        return Cgroup(self.is_v2, paths, list(above))

    def child(self, name: str) -> "Cgroup":
        return replace(self, paths={controller: path / name for controller, path in self.paths.items()})

    def children(self) -> list["Cgroup"]:
        names = {
            entry.name
            for path in self._directories
            if path.exists()
            for entry in path.iterdir()
            if entry.is_dir()
        }
        return [self.child(name) for name in sorted(names)]

    @property
    def name(self) -> str:
        return self.paths["pids"].name

    @property
    def can_freeze(self) -> bool:
        return self.is_v2 or "freezer" in self.paths

    def joined_by(self, argv: Argv) -> list[str | Path]:
        """A command that moves itself into this group and then becomes `argv`. On v2 a move is slow."""
        # On v1, `tasks` spares the kernel a global lock that costs tens of milliseconds.
        entrances = (
            path / ("tasks" if (path / "tasks").exists() else "cgroup.procs")
            for path in (*self._directories, *self.others)
        )
        moves = [f"echo 0 >{shlex.quote(str(entrance))}" for entrance in entrances]
        return ["/bin/sh", "-ec", "\n".join([*moves, 'exec "$@"']), "sh", *argv]

    def freeze(self) -> bool:
        """Whether it exists."""
        return self._set_frozen(True)

    def thaw(self) -> None:
        self._set_frozen(False)

    def is_frozen(self) -> bool:
        if self.is_v2:
            return _lines(self.paths["pids"] / "cgroup.freeze") == ["1"]
        return self.can_freeze and _lines(self.paths["freezer"] / "freezer.self_freezing") == ["1"]

    def kill(self) -> None:
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not self.is_v2:
            self.thaw()  # There, one that is frozen cannot even die.

    def create(self) -> None:
        for path in self._directories:
            if self.is_v2:
                _delegate(path.parent)
            path.mkdir(exist_ok=True)

    def limit(self, limits: CgroupLimits) -> None:
        quota_us = round(limits.cpus * _CPU_PERIOD_US)
        self._write("pids.max", limits.pids)
        if self.is_v2:
            self._write("cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
        else:
            self._write("cpu.cfs_period_us", _CPU_PERIOD_US)
            # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            self._write("cpu.cfs_quota_us", min(quota_us, self._inherited_quota_us() or quota_us))
        self._limit_memory(limits.memory_bytes)

    def stall_at(self, memory_bytes: int) -> bool:
        """A limit on memory at which the members wait and are not killed. False if they hold more already."""
        if self.is_v2:
            return self._throttle_at(memory_bytes)
        self._write("memory.oom_control", 1)
        try:
            self._limit_memory(memory_bytes)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def stall_all_at(self, memory_bytes: int | None) -> bool:
        """Like `stall_at`, for the groups below it together, and with no limit above at which they die."""
        if self.is_v2:
            self._write("memory.high", memory_bytes or "max")
            return True
        self._write("memory.oom_control", 1)
        try:
            self._write("memory.limit_in_bytes", memory_bytes or -1)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            return False
        return True

    def kill_at_limit(self) -> None:
        """On v1, a new group would otherwise stall if its parent does."""
        if not self.is_v2:
            self._write("memory.oom_control", 0)

    def stall_limit_bytes(self) -> int:
        return self._number("memory.high" if self.is_v2 else "memory.limit_in_bytes")

    def is_stalled(self) -> bool:
        if self.is_v2:
            return self.held_bytes() > self.stall_limit_bytes()
        # The kernel also marks every group below the one that is at its limit.
        own, above = (_lines(path / "memory.oom_control") for path in _lineage(self.paths["memory"])[:2])
        return "under_oom 1" in own and "under_oom 1" not in above

    def used_bytes(self) -> int:
        return self._number("memory.current" if self.is_v2 else "memory.usage_in_bytes")

    def held_bytes(self) -> int:
        """The memory that the kernel cannot take back. On v1, without the kernel's own."""
        if not self.is_v2:
            stat = self._memory_stat()
            return stat.get("total_rss", 0) + stat.get("total_shmem", 0)
        return self.unreclaimable_bytes()

    def unreclaimable_bytes(self) -> int:
        """All but its caches. v1 does not tell the kernel's caches from the kernel's other memory."""
        stat, prefix = self._memory_stat(), "" if self.is_v2 else "total_"
        names = ("active_file", "inactive_file", "slab_reclaimable")
        return max(self.used_bytes() - sum(stat.get(prefix + name, 0) for name in names), 0)

    def memory_limits(self) -> list[tuple["Cgroup", int]]:
        """This group and those above it, each with its memory limit, if it has one."""
        name = "memory.max" if self.is_v2 else "memory.limit_in_bytes"
        groups = (Cgroup(self.is_v2, {"memory": path}) for path in _lineage(self.paths["memory"]))
        return [(group, limit) for group in groups if (limit := group._number(name))]

    def ran_out_of_memory(self) -> bool:
        events = _lines(self.paths["memory"] / ("memory.events" if self.is_v2 else "memory.oom_control"))
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in events)

    def dirty_bytes(self) -> int:
        """What it and the groups below it have written that is not yet on disk."""
        return self._memory_stat().get("file_dirty" if self.is_v2 else "total_dirty", 0)

    def pids(self) -> set[int]:
        return {int(pid) for path in self._directories for pid in _lines(path / "cgroup.procs")}

    def is_populated(self) -> bool:
        """Whether any process is in it or below it. For v2 only."""
        return "populated 1" in _lines(self.paths["pids"] / "cgroup.events")

    def destroy(self) -> None:
        """Kills all that runs in it and below it, and removes it."""
        for child in self.children():
            child.destroy()
        deadline, kill_at = time.monotonic() + _EMPTY_WITHIN_S, 0.0
        with suppress(FileNotFoundError):
            self._write("pids.max", 0)  # So that nothing can fork faster than we kill.
        while not self._remove():
            if time.monotonic() > deadline:
                raise HostError(f"the processes of cgroup {self.name} did not end within {_EMPTY_WITHIN_S} s")
            if time.monotonic() > kill_at:
                self.kill()
                kill_at = time.monotonic() + _KILL_EVERY_S
            time.sleep(0.001)  # A delete waits for this, and a look costs far less than a kill.

    def _throttle_at(self, memory_bytes: int) -> bool:
        """v2 cannot stop a member at a limit. It slows one past `memory.high`, and kills at `memory.max`."""
        # For each 256 KiB, a thread sleeps 64 s times the square of the fraction by which the group is over,
        # and at most 2 s (mm/memcontrol.c). So one thread needs over 100 s to cross this gap.
        gap_bytes = max(memory_bytes // 10, _MIN_THROTTLED_BYTES)
        if memory_bytes < (before := self.stall_limit_bytes()):
            # A `memory.max` below the usage kills, where this only reclaims and keeps the usage from rising.
            self._write("memory.high", memory_bytes)
            if self.used_bytes() > memory_bytes + gap_bytes // 2:
                self._write("memory.high", before)
                return False
        self._limit_memory(memory_bytes + gap_bytes)
        self._write("memory.high", memory_bytes)
        return True

    def _limit_memory(self, memory_bytes: int) -> None:
        if self.is_v2:
            limits = [("memory.max", memory_bytes), ("memory.swap.max", 0)]
        else:
            limits = [("memory.limit_in_bytes", memory_bytes), ("memory.memsw.limit_in_bytes", memory_bytes)]
            if memory_bytes > self._number("memory.limit_in_bytes"):
                limits.reverse()  # The one with swap may never be the lower.
        for name, value in limits:
            if "sw" not in name or (self.paths["memory"] / name).exists():
                self._write(name, value)

    def _memory_stat(self) -> dict[str, int]:
        return {
            name: int(value) for name, value in map(str.split, _lines(self.paths["memory"] / "memory.stat"))
        }

    def _number(self, name: str) -> int:
        """0 if the group is gone, or has no such limit."""
        return next((int(line) for line in _lines(self.paths["memory"] / name) if line.isdigit()), 0)

    def _set_frozen(self, is_frozen: bool) -> bool:
        try:
            if self.is_v2:
                (self.paths["pids"] / "cgroup.freeze").write_text(str(int(is_frozen)))
            elif self.can_freeze:
                self._write("freezer.state", "FROZEN" if is_frozen else "THAWED")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
            return False
        return True

    @property
    def _directories(self) -> list[Path]:
        return sorted(set(self.paths.values()))

    def _write(self, name: str, value: object) -> None:
        with (self.paths[name.partition(".")[0]] / name).open("r+") as file:
            file.write(str(value))

    def _inherited_quota_us(self) -> int | None:
        quotas = [
            int(quota) * _CPU_PERIOD_US // int(_lines(path / "cpu.cfs_period_us")[0])
            for path in self.paths["cpu"].parents
            for quota in _lines(path / "cpu.cfs_quota_us")
        ]
        return min((quota for quota in quotas if quota > 0), default=None)

    def _remove(self) -> bool:
        for path in self._directories:
            try:
                path.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
                if error.errno != errno.ENOENT:
                    raise
        return True


def _delegate(parent: Path) -> None:
    control = parent / "cgroup.subtree_control"
    if set(_CONTROLLERS) <= set(control.read_text().split()):
        return
    try:
        control.write_text(" ".join(f"+{controller}" for controller in _CONTROLLERS))
    except OSError as error:
        raise HostError(
            f"cannot enable controllers in {parent}: {error.strerror}",
            hint="In a container, use the host's cgroup namespace, or move every process to a child group.",
        ) from None


def _mounts() -> dict[str, tuple[Path, Path]]:
    """For each v1 controller, and under "" for v2: the group that is mounted, and where."""
    found: dict[str, tuple[Path, Path]] = {}
    for line in _lines(Path("/proc/self/mountinfo")):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1]
        root, point = mount.split(" ")[3:5]
        for name in {"cgroup": options.split(",")[1:], "cgroup2": [""]}.get(kind, []):
            # The widest: in a container, the host's may be mounted over the container's own.
            if name not in found or len(root) < len(str(found[name][0])):
                found[name] = (Path(root), Path(point))
    return found


def _lineage(path: Path) -> list[Path]:
    return [path, *path.parents]


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV):  # The group has just been removed.
            return []
        raise
