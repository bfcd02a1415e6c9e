"""The OCI bundle of a sandbox."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from space.linux.mounts import IdRange
from space.model.host_mounts import HostMount
from space.model.shape import Shape
from space.worker.shares import mounting
from space.worker.storage import overlay

# In the guest. Its root has no power over the host either way. The agent keeps some of them from commands.
_CAPABILITY_NAMES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL MKNOD NET_ADMIN
    NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT SYS_NICE SYS_PTRACE
    SYS_RESOURCE
"""
_CAPABILITIES = [f"CAP_{name}" for name in _CAPABILITY_NAMES.split()]


DIRECTORY = Path("/machine")
IMAGE = Path("/image")
FILES = Path("/files")
"""Where runsc sees the bundle, the image that the guest begins in, and the directories of `overlay`."""
_EMPTY = str(DIRECTORY / "empty")


@dataclass(frozen=True)
class Storage:
    """How a guest gets its files."""

    mounts: list[object]
    ids: Sequence[IdRange]
    env: list[str] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=dict)
    script: str = "/.space/overlay"
    """The first process, which makes the guest's root of the mounts."""


def overlay_storage(
    shape: Shape, uid: int, host_mounts: Sequence[HostMount] = (), *, has_docker: bool = False
) -> Storage:
    _, *volumes = names = [*overlay.names(shape), *mounting.names(host_mounts)]
    # The host enforces it too, but older releases do not report its refusal of a chmod.
    shared = zip(mounting.names(host_mounts), host_mounts, strict=True)
    options = {name: {"options": ["ro"]} for name, mount in shared if mount.is_read_only}
    mounts: list[object] = [
        {"destination": f"/{name}", "type": "bind", "source": str(FILES / name), **options.get(name, {})}
        for name in names
    ]
    if has_docker:
        mounts.append({"destination": "/docker", "type": "bind", "source": str(FILES / overlay.DOCKER)})
        volumes.append("docker")
    return Storage(mounts, overlay.id_ranges(uid), [f"space_volumes={' '.join(volumes)}"])


def tmpfs_storage(at: Path, shape: Shape, uid: int, *, gofer: bool) -> Storage:
    """For rootless servers, and snapshots of format gvisor-1. Later releases need a gofer to make a tmpfs."""
    sizes_mib = {"disk": shape.disk_mib} | {f"volume{n}": size for n, size in enumerate(shape.volumes_mib)}
    mounts: list[object] = []
    annotations: dict[str, str] = {}
    for name, size_mib in sizes_mib.items():
        (at / name).mkdir()
        source = str(DIRECTORY / name)
        mounts.append(
            {"destination": "/disk" if name == "disk" else f"/disk/{name}", "type": "bind", "source": source}
        )
        hints = {"type": "tmpfs", "source": source, "share": "container", "options": f"size={size_mib}m"}
        annotations |= {f"dev.gvisor.spec.mount.{name}.{hint}": value for hint, value in hints.items()}
    if gofer:
        mounts.append({"destination": "/tmp", "type": "bind", "source": _EMPTY, "options": ["ro"]})
    return Storage(mounts, [IdRange(0, uid, 1)], annotations=annotations)


def write(at: Path, shape: Shape, storage: Storage, network: str | None, env: list[str]) -> None:
    """Writes the bundle to `at`, which is its directory as the worker sees it."""
    (at / "empty").mkdir()
    # Shown to runsc as the host's, which is how it learns the size of the guest's memory.
    (at / "meminfo").write_text(f"MemTotal: {shape.memory_mib * 1024} kB\n")
    mapping = [{"containerID": ids.inside, "hostID": ids.outside, "size": ids.size} for ids in storage.ids]
    config = {
        "ociVersion": "1.0.0",
        "root": {"path": _EMPTY, "readonly": True},
        "process": {
            "args": ["/.space/bin/busybox", "sh", storage.script],
            "env": [*storage.env, *env],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": 65_536, "hard": 65_536},
                {"type": "RLIMIT_FSIZE", "soft": 2**64 - 1, "hard": 2**64 - 1},
            ],
        },
        "mounts": storage.mounts,
        "annotations": {
            "dev.gvisor.spec.rootfs.type": "erofs",
            "dev.gvisor.spec.rootfs.source": str(IMAGE),
            **storage.annotations,
        },
        "linux": {
            "namespaces": [
                {"type": "user"},
                *([{"type": "network", "path": network}] if network else []),
            ],
            "uidMappings": mapping,
            "gidMappings": mapping,
        },
    }
    (at / "config.json").write_text(json.dumps(config))
