"""The OCI bundle of a sandbox.

Its root is an image that gVisor reads by itself, and its disk a file that only gVisor understands. So the
sandbox can name no file of the host's.
"""

import json
from pathlib import Path

from space.model.shape import Shape

# In the guest. Its root has no power over the host either way; raw sockets stay off.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *(
            "AUDIT_WRITE",
            "CHOWN",
            "DAC_OVERRIDE",
            "DAC_READ_SEARCH",
            "FOWNER",
            "FSETID",
            "IPC_LOCK",
            "IPC_OWNER",
        ),
        *("KILL", "MKNOD", "NET_ADMIN", "NET_BIND_SERVICE", "SETFCAP", "SETGID", "SETPCAP", "SETUID"),
        *("SYS_ADMIN", "SYS_CHROOT", "SYS_NICE", "SYS_PTRACE", "SYS_RESOURCE"),
    )
]


DIRECTORY = Path("/machine")
IMAGE = Path("/image")
"""Where runsc sees the bundle, and the root's image."""


def write(at: Path, shape: Shape, uid: int, network: str | None, env: list[str], *, gofer: bool) -> None:
    """`at` is the bundle's directory as we see it."""
    sizes_mib = {"disk": shape.disk_mib} | {
        f"volume{index}": size for index, size in enumerate(shape.volumes_mib)
    }
    for name in (*sizes_mib, "empty"):
        (at / name).mkdir()
    # Shown to runsc as the host's, which is how it learns the size of the guest's memory.
    (at / "meminfo").write_text(f"MemTotal: {shape.memory_mib * 1024} kB\n")
    empty = str(DIRECTORY / "empty")
    mounts: list[object] = []
    disks: dict[str, str] = {}
    for name, size_mib in sizes_mib.items():
        source = str(DIRECTORY / name)
        mounts.append(
            {"destination": "/disk" if name == "disk" else f"/disk/{name}", "type": "bind", "source": source}
        )
        # A tmpfs kept in a file. Unlike runsc's own overlay, it has a size in every release.
        hints = {"type": "tmpfs", "source": source, "share": "container", "options": f"size={size_mib}m"}
        disks |= {f"dev.gvisor.spec.mount.{name}.{hint}": value for hint, value in hints.items()}
    if gofer:
        mounts.append({"destination": "/tmp", "type": "bind", "source": empty, "options": ["ro"]})
    mapping = [{"containerID": 0, "hostID": uid, "size": 1}]
    config = {
        "ociVersion": "1.0.0",
        "root": {"path": empty, "readonly": True},
        "process": {
            "args": ["/.space/bin/busybox", "sh", "/.space/overlay"],
            "env": env,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": 65_536, "hard": 65_536},
                {"type": "RLIMIT_FSIZE", "soft": 2**64 - 1, "hard": 2**64 - 1},
            ],
        },
        "mounts": mounts,
        "annotations": {
            "dev.gvisor.spec.rootfs.type": "erofs",
            "dev.gvisor.spec.rootfs.source": str(IMAGE),
            **disks,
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
