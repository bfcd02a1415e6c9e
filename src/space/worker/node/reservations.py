"""An installation's share of the host: its range of uids and its cgroup. Both last until `space down`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from space.installation import RUNTIME_ROOT, Installation
from space.linux import files
from space.linux.cgroups import Cgroup
from space.linux.process_groups import ProcessGroup
from space.linux.scopes import SystemdScope
from space.model.errors import HostError

# Just above the ranges that systemd gives to containers.
_FIRST_UID = 0x7000_0000
_UIDS_PER_BLOCK = 65_536
_BLOCKS = 1024
_BLOCKS_DIR = RUNTIME_ROOT / "uids"


@dataclass(frozen=True)
class Reservation:
    version: Literal[1]
    block: int
    cgroup: Cgroup
    """Recorded, because the next worker may itself be started in another group."""

    @property
    def uids(self) -> range:
        first = _FIRST_UID + self.block * _UIDS_PER_BLOCK
        return range(first, first + _UIDS_PER_BLOCK)

    @property
    def watchdog_cgroup(self) -> Cgroup:
        return replace(self.cgroup.parent.child(f"{self.cgroup.name}-warden"), others=self.cgroup.others)


def scope_of(installation: Installation) -> SystemdScope | None:
    return None if installation.is_private else SystemdScope.named(f"space-{installation.id}")


def process_group_of(installation: Installation) -> ProcessGroup:
    """Returns a private server's stand-in for a cgroup. Such a server has nothing else to reserve."""
    return ProcessGroup.under(installation.runtime_dir / "machines")


def cgroup_for(installation: Installation) -> Cgroup:
    """Returns the cgroup for the machines of a new reservation outside Kubernetes."""
    if installation.is_private:
        return process_group_of(installation)
    scope = scope_of(installation)
    return (scope.cgroup if scope else Cgroup.parent_for_us()).child(f"space-{installation.id}")


def reserve(installation: Installation, *, is_in_pod: bool = False) -> Reservation:
    """Returns the reservation, made if need be.

    In a Pod it is outside the Pod's cgroup, which ends with it.
    """
    if installation.is_private:
        process_group_of(installation).create()
    if not is_in_pod and (scope := scope_of(installation)):
        scope.open()
    if not (reservation := reserved(installation)):
        cgroup = Cgroup.top().child(f"space-{installation.id}") if is_in_pod else cgroup_for(installation)
        reservation = Reservation(1, _take_block(installation), cgroup)
        files.write_record(_path(installation), reservation, durable=False)
    reservation.cgroup.create()
    return reservation


def reserved(installation: Installation) -> Reservation | None:
    if installation.is_private:
        return Reservation(1, 0, group) if (group := process_group_of(installation)).exists() else None
    try:
        return files.read_record(_path(installation), Reservation)
    except FileNotFoundError:
        return None


def release(installation: Installation) -> None:
    """Ends every machine of the installation."""
    if installation.is_private:
        process_group_of(installation).destroy()
    elif reservation := reserved(installation):
        reservation.watchdog_cgroup.destroy()
        reservation.cgroup.destroy()
        _path(installation).unlink()
        (_BLOCKS_DIR / str(reservation.block)).unlink(missing_ok=True)
    if scope := scope_of(installation):
        scope.close()


def _take_block(installation: Installation) -> int:
    _BLOCKS_DIR.mkdir(parents=True, exist_ok=True)
    for block in range(_BLOCKS):
        with suppress(FileExistsError):
            (_BLOCKS_DIR / str(block)).symlink_to(installation.runtime_dir)
            return block
    raise HostError(f"this host already has {_BLOCKS} installations", hint=f"See {_BLOCKS_DIR}.")


def _path(installation: Installation) -> Path:
    return installation.runtime_dir / "reservation.json"
