"""Starts the gateway's processes and connects the api to them. It sees no secret and no guest."""

import asyncio
import logging
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from space.gateway.rate_limits import SecretRateLimiter
from space.rpc.channel import Channel
from space.tasks import Tasks

_UCRED = struct.Struct("iII")

logger = logging.getLogger(__name__)


@dataclass
class _Process:
    channel: Channel
    lock: asyncio.Lock


class GatewaySupervisor:
    def __init__(self, api_uid: int) -> None:
        self._api_uid = api_uid
        self._processes: dict[str, _Process] = {}
        self._tasks = Tasks()
        # Here, because one secret may be in use in several processes.
        self._rate_limiter = SecretRateLimiter()

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            _, uid, _ = _UCRED.unpack(
                connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
            )
            if uid in (0, self._api_uid):
                self._tasks.start(self._connect_api(Channel(connection)), "api connection")
            else:
                connection.close()

    async def _connect_api(self, api: Channel) -> None:
        ours, theirs = socket.socketpair()
        try:
            with suppress(ConnectionError), ours, theirs:
                key = (await api.receive())["key"]
                process = self._processes.get(key) or self._start(key)
                async with process.lock:
                    await process.channel.send(None, ours)
                await api.send(None, theirs)
        finally:
            api.close()

    def _start(self, key: str) -> _Process:
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", "-m", "space.gateway", "--process", str(theirs.fileno())]
            child = subprocess.Popen(argv, pass_fds=[theirs.fileno()])
        process = self._processes[key] = _Process(Channel(ours), asyncio.Lock())
        self._tasks.start(self._supervise(key, process, child), f"process {key}")
        return process

    async def _supervise(self, key: str, process: _Process, child: subprocess.Popen[bytes]) -> None:
        try:
            with suppress(ConnectionError):
                while True:
                    secret_id, per_minute = await process.channel.receive()
                    async with process.lock:
                        await process.channel.send(self._rate_limiter.take(secret_id, per_minute))
        finally:
            del self._processes[key]
            process.channel.close()
            child.kill()
            if await asyncio.to_thread(child.wait) > 0:
                logger.error("process %s ended with code %d", key, child.returncode)
