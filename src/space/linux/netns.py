"""Network namespaces held by a descriptor. With no name and no mount, one cannot outlive its users."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from space.linux.libc import CLONE_NEWNET, setns, unshare

_CURRENT = "/proc/thread-self/ns/net"


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def create(cls) -> Self:
        with _restoring_namespace():
            unshare(CLONE_NEWNET)
            return cls(os.open(_CURRENT, os.O_RDONLY))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @property
    def path(self) -> str:
        """A path at which another root process can open the namespace."""
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    def fileno(self) -> int:
        return self._fd

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves this thread into the namespace, for new sockets and children. Never await in the block."""
        with _restoring_namespace():
            setns(self._fd, CLONE_NEWNET)
            yield

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


@contextmanager
def _restoring_namespace() -> Iterator[None]:
    original = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        setns(original, CLONE_NEWNET)
        os.close(original)
