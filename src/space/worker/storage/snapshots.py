"""A saved machine on disk: the runtime's files, and a record of what they can be restored into."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from space.linux import files
from space.model.errors import HostError
from space.model.limits import MIB
from space.model.shape import ResourceRequest
from space.rpc.worker.messages import MachineSpec
from space.worker.storage import overlay

RECORD_NAME = "snapshot.json"


@dataclass(frozen=True)
class SnapshotMetadata:
    version: Literal[1]
    spec: MachineSpec


def publish(saved: list[Path], spec: MachineSpec, snapshot: Path) -> None:
    """Moves the files into a snapshot, as root's and read-only. Whatever wrote them must have ended."""
    with files.building(snapshot) as partial:
        partial.mkdir()
        for path in saved:
            if path.is_symlink() or not path.is_file():
                raise HostError(f"the runtime saved no file {path.name}")
            os.chown(path, 0, 0)
            path.chmod(0o444)
            path.rename(partial / path.name)
        files.write_record(partial / RECORD_NAME, SnapshotMetadata(1, spec), durable=False)


def seal(snapshot: Path, spec: MachineSpec) -> None:
    """Completes a directory that a runtime's `capture` has filled."""
    for path in snapshot.iterdir():
        path.chmod(0o444)
    files.write_record(snapshot / RECORD_NAME, SnapshotMetadata(1, spec), durable=False)


def link(snapshot: Path, copy: Path) -> None:
    """Makes a copy of hard links, which outlasts the original and shares its page cache."""
    copy.mkdir(exist_ok=True)
    for path in snapshot.glob("[!.]*"):
        (copy / path.name).hardlink_to(path)


def disk_of(snapshot: Path) -> Path | None:
    return next((path for name in ("disk", overlay.DISK) if (path := snapshot / name).is_file()), None)


def has_only_files(snapshot: Path) -> bool:
    """Whether the processes were not saved, so that a machine must boot from the disk."""
    return set(snapshot.glob("[!.]*")) == {disk_of(snapshot), snapshot / RECORD_NAME}


def drop_processes(snapshot: Path) -> None:
    """Leaves only the disk. A snapshot that has its files in its memory stays whole."""
    if disk := disk_of(snapshot):
        for path in set(snapshot.iterdir()) - {disk, snapshot / RECORD_NAME}:
            path.unlink()


def memory_mib(snapshot: Path) -> int:
    """The size of all but its disk: about the most that a machine holds just after it is restored."""
    disk = disk_of(snapshot)
    return sum(path.stat().st_blocks for path in snapshot.iterdir() if path != disk) * 512 // MIB


def spec_of(snapshot: Path) -> MachineSpec:
    return files.read_record(snapshot / RECORD_NAME, SnapshotMetadata).spec


def checked_spec(snapshot: Path, spec: MachineSpec) -> MachineSpec:
    """Returns the spec to restore into.

    Its vCPUs and memory are the snapshot's own, since the database misses a resize whose reply was lost.
    """
    taken_in = spec_of(snapshot)
    size = ResourceRequest(taken_in.shape.vcpu, taken_in.shape.memory_mib)
    if taken_in != replace(spec, shape=size.applied_to(spec.shape)):
        raise HostError(f"the snapshot restores only into {taken_in}")
    return taken_in
