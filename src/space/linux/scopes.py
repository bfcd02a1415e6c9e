"""A part of the cgroup v2 tree that systemd leaves to us: a transient scope with `Delegate=yes`.

A service's own delegated group will not do. Once that has controllers on for groups below it, it can hold no
process, so systemd could not start the service again while a sandbox ran.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from space.linux.cgroups import Cgroup
from space.linux.commands import run
from space.model.errors import HostError

_SLICE = "space.slice"
_SERVICE = "space.service"
_BOOTED_BY_SYSTEMD = Path("/run/systemd/system")  # As sd_booted(3) tells.
# systemd removes a scope that has no process, so one waits in it for as long as we want it.
_HOLDER = ("setsid", "env", "--ignore-environment", "sh", "-c", "sleep infinity </dev/null >/dev/null 2>&1 &")


@dataclass(frozen=True)
class SystemdScope:
    cgroup: Cgroup
    """Only its children may hold processes."""

    @classmethod
    def named(cls, name: str) -> Self | None:
        """Returns None where systemd does not manage cgroup v2."""
        if not _BOOTED_BY_SYSTEMD.is_dir() or not Cgroup.top().is_v2:
            return None
        # systemd itself is in init.scope, at the top of its tree.
        return cls(Cgroup.of_process(1).parent.child(_SLICE).child(f"{name}.scope"))

    def open(self) -> None:
        """Starts the scope, unless it is running."""
        if self._holder.pids():
            return
        if not self.cgroup.is_populated():
            self._start()
        (holder := self._holder.paths["pids"]).mkdir(exist_ok=True)
        for pid in self.cgroup.pids():
            (holder / "cgroup.procs").write_text(str(pid))
        if not self._holder.pids():  # Someone killed it.
            run(self._holder.joined_by(_HOLDER), cwd=Path("/"))

    def close(self) -> None:
        """Ends the holder. systemd removes the scope when its last process has ended."""
        self._holder.destroy()

    @property
    def _holder(self) -> Cgroup:
        return self.cgroup.child("holder")

    def _start(self) -> None:
        with suppress(HostError):  # systemd may not have noticed yet that the last one is empty.
            run(["systemctl", "stop", self.cgroup.name])
        # At shutdown the order is the reverse, so the service can still suspend the sandboxes.
        own = [
            part for part in Cgroup.of_process(os.getpid()).paths["pids"].parts if part.endswith(".service")
        ]
        properties = [
            "Delegate=yes",
            "TasksMax=infinity",
            *(f"Before={unit}" for unit in {_SERVICE, *own[:1]}),
        ]
        argv = ["systemd-run", "--scope", "--quiet", "--collect", "--description=Space sandboxes"]
        argv += [f"--unit={self.cgroup.name}", f"--slice={_SLICE}"]
        argv += [f"--property={each}" for each in properties]
        run([*argv, *_HOLDER], cwd=Path("/"))
