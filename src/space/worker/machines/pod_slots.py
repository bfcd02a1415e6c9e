"""Runs machines in Kubernetes Pods. A machine uses the Pod's cgroup, and its network through its shim."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from space import shim
from space.linux.cgroups import Cgroup
from space.linux.netns import NetworkNamespace
from space.linux.processes import ProcessId
from space.model.errors import CapacityUnavailable, ServiceUnavailable
from space.rpc.worker.messages import PodRef

# As deep as kubepods/burstable/POD/CONTAINER, under a root of the kubelet's own.
_MAX_DEPTH = 4

# One call can start several machines, by many paths, and all of them belong in its Pod.
_current: ContextVar[PodRef | None] = ContextVar("pod", default=None)


@dataclass(frozen=True)
class PodSlot:
    shim: ProcessId
    cgroup: Cgroup

    def connect(self) -> socket.socket:
        """Connects to the Pod's shim."""
        try:
            namespace = NetworkNamespace.of_process(self.shim.pid)
            try:
                with namespace.entered():
                    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            finally:
                namespace.close()
            if self.shim.is_alive() and not connection.connect_ex(shim.ADDRESS):
                return connection
            connection.close()
        except (FileNotFoundError, ProcessLookupError):
            pass
        raise ServiceUnavailable("the shim of the sandbox's Pod is not answering")


@contextmanager
def using(pod: PodRef | None) -> Iterator[None]:
    token = _current.set(pod)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> PodRef | None:
    return _current.get()


def find(pod: PodRef) -> PodSlot:
    """Finds the Pod on this node.

    It must run Space's shim, so that no caller can borrow another Pod's network.
    """
    # The systemd driver writes a uid with underscores.
    names = {f"pod{pod.pod_uid}", f"pod{pod.pod_uid.replace('-', '_')}.slice"}
    level = [Cgroup.top().paths["pids"]]
    for depth in range(_MAX_DEPTH):
        level = [child for path in level for child in path.glob("*/") if "pod" in child.name or depth < 2]
        for directory in (path for path in level if path.name.endswith(tuple(names))):
            for listing in directory.glob(f"*{pod.container_id}*/cgroup.procs"):
                with suppress(OSError):
                    for pid in map(int, listing.read_text().split()):
                        if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"/space/shim.py\0"):
                            return PodSlot(ProcessId.of(pid), Cgroup.of_process(pid).parent)
                raise ServiceUnavailable("the shim of the sandbox's Pod has yet to start")
    raise CapacityUnavailable("the sandbox's Pod has ended")
