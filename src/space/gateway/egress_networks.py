"""The network from which a sandbox's connections leave: the gateway's own, or that of the sandbox's Pod."""

import asyncio
import errno
import socket

from space.guest.waiting import wait_readable

_TIMEOUT_S = 10


class EgressNetwork:
    def __init__(self, shim: socket.socket | None = None) -> None:
        self._shim = shim
        self._lock = asyncio.Lock()
        self._is_requested = False
        if shim:
            shim.setblocking(False)

    async def new_socket(self) -> socket.socket:
        """Fails if the shim is gone: a socket in the gateway's own network would evade the Pod's policy."""
        if not self._shim:
            return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        async with self._lock, asyncio.timeout(_TIMEOUT_S):
            # A flow that was cut while it waited leaves its socket to the next.
            if not self._is_requested:
                self._shim.send(b"?")
                self._is_requested = True
            await wait_readable(self._shim.fileno())
            _, fds, _, _ = socket.recv_fds(self._shim, 1, 1)
            self._is_requested = False
        if not fds:
            raise OSError(errno.ENETDOWN, "the sandbox's Pod gave no socket")
        connection = socket.socket(fileno=fds[0])
        connection.setblocking(False)
        return connection

    def close(self) -> None:
        if self._shim:
            self._shim.close()
