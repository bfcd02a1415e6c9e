"""Mounts that the host never sees, so that none can be left behind, or walked into by mistake."""

import asyncio
import os
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from space.linux import commands, libc
from space.model.errors import HostError

T = TypeVar("T")


class IdRange(NamedTuple):
    """One line of a user namespace's uid_map and gid_map."""

    inside: int
    outside: int
    size: int


class MountNamespace:
    """A mount namespace that belongs to one thread."""

    def __init__(self, thread: ThreadPoolExecutor, thread_id: int) -> None:
        self._thread = thread
        self._thread_id = thread_id

    async def call(self, work: Callable[[], T]) -> T:
        """Runs `work` in the namespace. The programs that it starts inherit the namespace."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def command(self, argv: commands.Argv) -> commands.Argv:
        return ["nsenter", f"--mount=/proc/{self._thread_id}/ns/mnt", *argv]


@asynccontextmanager
async def private() -> AsyncIterator[MountNamespace]:
    """Yields a new namespace. It is emptied afterwards, so that a leftover process pins no host mount.

    What a jail has bound from it lasts as long as the jail.
    """
    thread = ThreadPoolExecutor(1)
    try:
        namespace = MountNamespace(thread, await asyncio.wrap_future(thread.submit(_unshare_mounts)))
        try:
            yield namespace
        finally:
            await asyncio.shield(namespace.call(lambda: libc.unmount(Path("/"))))
    finally:
        thread.shutdown(wait=False)


def _unshare_mounts() -> int:
    libc.unshare(libc.CLONE_NEWNS)
    libc.mount("", Path("/"), "", libc.MS_REC | libc.MS_PRIVATE)
    return threading.get_native_id()


@contextmanager
def id_mapping(ranges: Sequence[IdRange]) -> Iterator[int]:
    """Yields the descriptor of a new user namespace, for `libc.bind_idmapped`."""
    with subprocess.Popen(
        ["unshare", "--user", "sh", "-c", "echo; read line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": commands.PATH},
    ) as holder:
        assert holder.stdout
        if not holder.stdout.read(1):
            raise HostError("cannot make a user namespace")
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(
                "".join("{} {} {}\n".format(*each) for each in ranges)
            )
        fd = os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)
