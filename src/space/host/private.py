"""The private server of a user who is not root. docs/rootless.md describes it."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from space.host import services
from space.installation import Installation
from space.linux import user_namespace
from space.linux.processes import ProcessId
from space.model.errors import HostError
from space.settings import Settings
from space.worker.node import reservations

DIFFERENCES = {
    "users": "sandboxes and services all run as you, kept apart by namespaces alone; "
    "code that broke out of gVisor or a service would have your uid",
    "services": "code that took over the API server or the gateway could reach, as you, the host's network, "
    "its abstract sockets (an X server's gives your desktop) and your kernel keyrings; "
    "the worker has no jail",
    "limits": "the host enforces no limit on a sandbox's CPU, memory or processes, only on its disk; "
    "root in a sandbox can slow this host, or run it out of memory",
    "memory": "each sandbox reserves its whole size, so fewer fit",
    "files": "a sandbox has no disk, so its crash, or a reboot without `space down`, loses what it wrote "
    "since its last snapshot; snapshots take longer the more it has written",
    "missing": "virtual machines, live host directories (-v syncs instead), Docker in a sandbox, "
    "resizing without a restart, and clusters",
    "port": "other users can connect to the API's port, where they need your key; "
    "while the server is down, they can listen there",
}
"""What is weaker or missing, for `space doctor`."""

_MAX_SOCKET_PATH_BYTES = 107
_LONGEST_SOCKET = ".s.PGSQL.5432"
# Every service's jail has these.
_SEEN_BY_SERVICES = ("/usr", "/etc", sys.prefix, sys.base_prefix)


def enter(installation: Installation) -> None:
    """Makes this process the root of the server's user namespace, for good. It must have one thread."""
    os.environ["SPACE_DATA_DIR"] = str(installation.data_dir)
    user_namespace.enter(_processes(installation))


def check(settings: Settings, *, is_joining: bool = False) -> None:
    """Rejects settings that a private server cannot have."""
    installation, hint = (
        Installation(settings.data_dir, is_private=True),
        "Choose another with SPACE_DATA_DIR.",
    )
    if settings.controller or is_joining:
        raise HostError("a cluster's hosts need root", hint="Use sudo.")
    socket_bytes = len(bytes(installation.database_socket_dir / _LONGEST_SOCKET))
    if (excess := socket_bytes - _MAX_SOCKET_PATH_BYTES) > 0:
        raise HostError(f"the path {installation.data_dir} is {excess} bytes too long for sockets", hint=hint)
    for directory in _SEEN_BY_SERVICES:
        if installation.data_dir.is_relative_to(Path(directory).resolve()):
            raise HostError(f"the data directory is in {directory}, which the gateway can read", hint=hint)


def _processes(installation: Installation) -> Iterator[ProcessId]:
    if not os.access(installation.runtime_dir, os.R_OK):
        return
    yield from reservations.process_group_of(installation).leaders()
    yield from filter(None, (services.running(installation, name) for name in ("supervisor", "worker")))
