"""The network from which a sandbox's connections leave: the gateway's own, or that of the sandbox's Pod."""

import asyncio
import errno
import socket

from space.guest.waiting import wait_readable

_WITHIN_S = 10


class EgressNetwork:
    def __init__(self, shim: socket.socket | None = None) -> None:
        self._shim = shim
        self._turn = asyncio.Lock()
        self._is_owed = False
        if shim:
            shim.setblocking(False)

    async def new_socket(self) -> socket.socket:
        """If the shim has gone there is none: the gateway's own network would evade the Pod's policy."""
        if not self._shim:
            return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        async with self._turn, asyncio.timeout(_WITHIN_S):
            # A flow that was cut while it waited leaves its socket to the next.
            if not self._is_owed:
                self._shim.send(b"?")
                self._is_owed = True
            await wait_readable(self._shim.fileno())
            _, fds, _, _ = socket.recv_fds(self._shim, 1, 1)
            self._is_owed = False
        if not fds:
            raise OSError(errno.ENETDOWN, "the sandbox's Pod gave no socket")
        made = socket.socket(fileno=fds[0])
        made.setblocking(False)
        return made

    def close(self) -> None:
        if self._shim:
            self._shim.close()
