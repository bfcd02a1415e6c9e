"""Network namespaces held by a descriptor. With no name and no mount, one cannot outlive its users."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self, TypeVar

from space.installation import is_rootless
from space.linux.libc import CLONE_NEWNET, setns, unshare

T = TypeVar("T")

_CURRENT = "/proc/thread-self/ns/net"


class NetworkNamespace:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def create(cls) -> Self:
        return cls(_visit(lambda: unshare(CLONE_NEWNET), lambda: os.open(_CURRENT, os.O_RDONLY)))

    @classmethod
    def of_process(cls, pid: int) -> Self:
        return cls(os.open(f"/proc/{pid}/ns/net", os.O_RDONLY))

    @property
    def path(self) -> str:
        """A path at which another root process can open the namespace."""
        return f"/proc/{os.getpid()}/fd/{self._fd}"

    def fileno(self) -> int:
        return self._fd

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` in the namespace, which its new sockets and children keep."""
        return _visit(lambda: setns(self._fd, CLONE_NEWNET), work)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Like `call`, for a block. It needs root. Never await in the block."""
        with _restoring_namespace():
            setns(self._fd, CLONE_NEWNET)
            yield

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def _visit(enter: Callable[[], None], work: Callable[[], T]) -> T:
    def inside() -> T:
        enter()
        return work()

    if is_rootless():  # Only root may return to the host's namespace, so this thread must not leave it.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()
    with _restoring_namespace():
        return inside()


@contextmanager
def _restoring_namespace() -> Iterator[None]:
    original = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        setns(original, CLONE_NEWNET)
        os.close(original)
