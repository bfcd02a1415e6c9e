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
        with _returning():
            unshare(CLONE_NEWNET)
            return cls(os.open(_CURRENT, os.O_RDONLY))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @property
    def path(self) -> str:
        """How another of root's processes can open it."""
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    def fileno(self) -> int:
        return self._fd

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets and children made in the block belong here. It moves the thread: never await in it."""
        with _returning():
            setns(self._fd, CLONE_NEWNET)
            yield

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


@contextmanager
def _returning() -> Iterator[None]:
    home = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        setns(home, CLONE_NEWNET)
        os.close(home)
