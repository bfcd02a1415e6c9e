"""Control groups, the same on v1 and v2."""

import errno
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from space.model.errors import HostError

_CONTROLLERS = ("memory", "cpu", "pids")
_CPU_PERIOD_US = 100_000
_EMPTY_WITHIN_S = 30


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    cpus: float
    pids: int


@dataclass(frozen=True)
class Cgroup:
    is_v2: bool
    paths: dict[str, Path]
    """Its directory for each controller. On v2 they are all one."""

    @classmethod
    def parent_for_us(cls) -> Self:
        """Where new groups go: on v1 below our own; on v2, where only leaves hold processes, at the top."""
        mounts = _mounts()
        if set(_CONTROLLERS) <= mounts.keys():
            own = {
                controller: Path(path)
                for _, controllers, path in (line.split(":", 2) for line in _lines(Path("/proc/self/cgroup")))
                for controller in controllers.split(",")
            }
            paths = {name: mounts[name][1] / own[name].relative_to(mounts[name][0]) for name in _CONTROLLERS}
            return cls(is_v2=False, paths=paths)
        if "" in mounts and set(_CONTROLLERS) <= set(
            (mounts[""][1] / "cgroup.controllers").read_text().split()
        ):
            return cls(is_v2=True, paths=dict.fromkeys(_CONTROLLERS, mounts[""][1]))
        raise HostError("the cgroup controllers memory, cpu and pids are not all mounted")

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.is_v2, {controller: path / name for controller, path in self.paths.items()})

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
    def entrances(self) -> list[Path]:
        """A process with one thread joins by writing 0 to each."""
        # On v1, `tasks` spares the kernel a global lock that costs tens of milliseconds.
        return [path / ("cgroup.procs" if self.is_v2 else "tasks") for path in self._directories]

    def create(self) -> None:
        for path in self._directories:
            if self.is_v2:
                _delegate(path.parent)
            path.mkdir(exist_ok=True)

    def limit(self, limits: Limits) -> None:
        quota_us = round(limits.cpus * _CPU_PERIOD_US)
        self._write("pids.max", limits.pids)
        if self.is_v2:
            self._write("memory.max", limits.memory_bytes)
            self._write("cpu.max", f"{quota_us} {_CPU_PERIOD_US}")
            swap, swap_limit = "memory.swap.max", 0
        else:
            self._write("memory.limit_in_bytes", limits.memory_bytes)
            self._write("cpu.cfs_period_us", _CPU_PERIOD_US)
            # v1 refuses a quota above an ancestor's, which then is the tighter limit anyway.
            self._write("cpu.cfs_quota_us", min(quota_us, self._inherited_quota_us() or quota_us))
            swap, swap_limit = "memory.memsw.limit_in_bytes", limits.memory_bytes
        if (self.paths["memory"] / swap).exists():
            self._write(swap, swap_limit)

    def memory_ceiling_bytes(self) -> int | None:
        """The tightest memory limit on this group or above it."""
        name = "memory.max" if self.is_v2 else "memory.limit_in_bytes"
        values = [value for path in _lineage(self.paths["memory"]) for value in _lines(path / name)]
        return min((int(value) for value in values if value != "max"), default=None)

    def ran_out_of_memory(self) -> bool:
        events = _lines(self.paths["memory"] / ("memory.events" if self.is_v2 else "memory.oom_control"))
        return any(line.startswith("oom_kill ") and line != "oom_kill 0" for line in events)

    def dirty_bytes(self) -> int:
        """What it and the groups below it have written that is not yet on disk."""
        fields = dict(line.split() for line in _lines(self.paths["memory"] / "memory.stat"))
        return int(fields.get("file_dirty" if self.is_v2 else "total_dirty", 0))

    def pids(self) -> set[int]:
        return {int(pid) for path in self._directories for pid in _lines(path / "cgroup.procs")}

    def destroy(self) -> None:
        """Kills all that runs in it and below it, and removes it."""
        for child in self.children():
            child.destroy()
        deadline = time.monotonic() + _EMPTY_WITHIN_S
        with suppress(FileNotFoundError):
            self._write("pids.max", 0)  # So that nothing can fork faster than we kill.
        while not self._remove():
            if time.monotonic() > deadline:
                raise HostError(f"the processes of cgroup {self.name} did not end within {_EMPTY_WITHIN_S} s")
            for pid in self.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)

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
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            found.setdefault(name, (Path(root), Path(point)))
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
