"""Where Docker keeps its images, containers and volumes: on the sandbox's disk, where no export sees them.

An export would drop the devices and attributes that mark a layer's removed files, and so change the images.
"""

import json
from contextlib import suppress
from pathlib import Path

from space.guest.fs import mounts
from space.guest.process.spool import mount_hidden

DIRECTORY = Path("/var/lib/docker")

# Under gVisor the root is an overlay of the host's, which cannot hold another's layers. This is beside it.
BESIDE_ROOT = Path("/dev/.space/docker")


def mount() -> None:
    if not BESIDE_ROOT.is_dir():
        mount_hidden(DIRECTORY, 0o710)
    elif DIRECTORY not in mounts.points():
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        mounts.bind(BESIDE_ROOT, DIRECTORY)
    # Always with the root's files, which are all that a start on another runtime keeps.
    mount_hidden(DIRECTORY / "volumes", 0o701)


def has_restart_policies() -> bool:
    for path in DIRECTORY.glob("containers/*/hostconfig.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if path.is_file() and json.loads(path.read_bytes())["RestartPolicy"]["Name"] not in ("", "no"):
                return True
    return False
