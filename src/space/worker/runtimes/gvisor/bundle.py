"""The OCI bundle of a sandbox.

Its root is an image that gVisor reads by itself, and its disk a file that only gVisor understands. So there
is no gofer process, and the sandbox can name no file of the host's.
"""

import json
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Bundle:
    """Where runsc sees its files."""

    directory: Path
    image: Path

    def write(self, at: Path, shape: Shape, uid: int, network: str | None, env: list[str]) -> None:
        """`at` is the bundle's directory as we see it."""
        for name in ("disk", "empty"):
            (at / name).mkdir()
        # Shown to runsc as the host's, which is how it learns the size of the guest's memory.
        (at / "meminfo").write_text(f"MemTotal: {shape.memory_mib * 1024} kB\n")
        disk = str(self.directory / "disk")
        mapping = [{"containerID": 0, "hostID": uid, "size": 1}]
        config = {
            "ociVersion": "1.0.0",
            "root": {"path": str(self.directory / "empty"), "readonly": True},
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
            "mounts": [{"destination": "/disk", "type": "bind", "source": disk}],
            "annotations": {
                "dev.gvisor.spec.rootfs.type": "erofs",
                "dev.gvisor.spec.rootfs.source": str(self.image),
                # A tmpfs kept in a file. Unlike runsc's own overlay, it has a size in every release.
                "dev.gvisor.spec.mount.disk.type": "tmpfs",
                "dev.gvisor.spec.mount.disk.source": disk,
                "dev.gvisor.spec.mount.disk.share": "container",
                "dev.gvisor.spec.mount.disk.options": f"size={shape.disk_mib}m",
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
