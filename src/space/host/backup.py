"""Writes a backup of an installation, and imports the disks of one that has been restored."""

import os
from pathlib import Path

from space.installation import Installation
from space.linux import files
from space.linux.commands import run
from space.model.errors import HostError
from space.worker.machines.machine import CLAIM_NAME, RECORD_NAME
from space.worker.storage import overlay
from space.worker.storage.local_store import LocalStore

# Not under the store, which on the next host may be a mount point.
_RESTORED = "restored-disks"
_MACHINE_FILES = (RECORD_NAME, CLAIM_NAME, "disk", overlay.DISK)
_TIMEOUT_S = 7 * 86_400


def write(installation: Installation, target: Path) -> None:
    """Writes the archive. The caller keeps the server from starting meanwhile."""
    _require_down(installation, "for a backup")
    if target.exists() or not target.parent.is_dir():
        raise HostError(f"{target} must be a new file in a directory that exists")
    store, data_dir = LocalStore(installation), installation.data_dir
    if target.is_relative_to(data_dir):
        raise HostError(f"{target} must be outside the data directory")
    parts = (
        installation.database_dir,
        installation.objects_dir,
        installation.templates_dir,
        installation.keyring_file.parent,
        installation.authority_file,
        installation.api_key_file,
        installation.group_key_id_file,
        # A stopped sandbox's volumes are read in the environment that it ran in.
        installation.environments_dir,
        installation.artifacts_dir,
    )
    try:
        store.open()
        restore_disks(installation)
        # A part may be a link to another disk. A machine's file never is, unless its runtime was taken over.
        paths = [f"{part.name}/." if part.is_dir() else part.name for part in parts if part.exists()]
        paths += [
            str(path.relative_to(data_dir))
            for machine in store.machines_dir.iterdir()
            for name in _MACHINE_FILES
            if (path := machine / name).is_file() and not path.is_symlink()
        ]
        with files.building(target) as partial:
            partial.touch(0o600, exist_ok=False)
            renaming = f"--transform=s,^{store.machines_dir.relative_to(data_dir)}/,{_RESTORED}/,"
            run(
                ["tar", "--create", "--sparse", f"--file={partial}", renaming, "--null", "--files-from=-"],
                stdin=b"\0".join(map(os.fsencode, paths)),
                cwd=data_dir,
                timeout_s=_TIMEOUT_S,
            )
    finally:
        store.close()


def restore_disks_offline(installation: Installation) -> None:
    """Imports the disks without a start, which would migrate a database that an older release is to open."""
    _require_down(installation, "to restore disks")
    try:
        restore_disks(installation)
    finally:
        LocalStore(installation).close()


def restore_disks(installation: Installation) -> None:
    """Moves restored disks into the store, before a worker starts. It is safe to interrupt and repeat."""
    if not (restored := installation.data_dir / _RESTORED).exists():
        return
    (store := LocalStore(installation)).open()
    for machine in list(restored.iterdir()):
        if not (target := store.machines_dir / machine.name).exists():
            with files.building(target) as partial:
                # Never a clone: on btrfs, a file must be written in the store to be cloned there later.
                run(
                    ["cp", "-R", "--sparse=always", "--reflink=never", machine, partial], timeout_s=_TIMEOUT_S
                )
        files.remove(machine)
    restored.rmdir()


def _require_down(installation: Installation, purpose: str) -> None:
    if installation.runtime_dir.exists():
        raise HostError(f"the server must be down {purpose}", hint="Run `space down` first.")
