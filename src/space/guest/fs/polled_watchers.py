"""Watches that outlast a connection, and so a suspension. Each is a child process that the agent polls."""

import asyncio
import json
import socket

from space.guest import protocol
from space.guest.fs.helpers import FileHelpers
from space.guest.protocol import OK, CallError, FileOp, Message, encode_message

MAX_WATCHERS = 64


class _Watcher:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self._reader = reader
        self._lock = asyncio.Lock()
        self._last: tuple[str, asyncio.Future[tuple[bytes, Message]]] | None = None

    async def poll(self, call_id: str) -> tuple[bytes, Message]:
        """Returns the changes as frames, and the last reply. A repeated call gets the same again."""

        async def fetch() -> tuple[bytes, Message]:
            *changes, reply = await self.exchange(b"?")
            return b"".join(map(encode_message, changes)), reply

        if not (self._last and self._last[0] == call_id):
            self._last = call_id, asyncio.ensure_future(fetch())
        # Shielded from a hang-up, or the next poll would get the rest of this reply.
        return await asyncio.shield(self._last[1])

    async def exchange(self, data: bytes) -> list[Message]:
        """Returns the child's changes, followed by its last reply."""
        messages: list[Message] = []
        async with self._lock:
            self.writer.write(data)
            while not messages or messages[-1]["type"] in ("change", "heartbeat"):
                try:
                    _, payload = await protocol.read_frame(self._reader, protocol.MAX_REPLY_BYTES)
                except (EOFError, OSError):
                    return [CallError("not_found", "the watcher has ended").reply]
                messages.append(json.loads(payload))
        return [message for message in messages if message["type"] != "heartbeat"]


class PolledWatchers:
    def __init__(self, helpers: FileHelpers) -> None:
        self._helpers = helpers
        self._watchers: dict[str, _Watcher] = {}
        self._starting = 0

    async def create(self, name: str, **fields: object) -> Message:
        if name in self._watchers:  # A save cut the first reply.
            return OK
        if len(self._watchers) + self._starting >= MAX_WATCHERS:
            raise CallError("rate_limited", f"the sandbox already has {MAX_WATCHERS} watchers")
        self._starting += 1
        try:
            return await self._start(name, fields)
        finally:
            self._starting -= 1

    async def _start(self, name: str, request: Message) -> Message:
        ours, theirs = socket.socketpair()
        with theirs:
            self._helpers.run(request | {"call": FileOp.POLLED_WATCH}, theirs.fileno())
        watcher = _Watcher(*await asyncio.open_unix_connection(sock=ours))
        try:
            if (reply := (await watcher.exchange(b""))[-1]) == OK:
                self._watchers[name] = watcher
            return reply
        finally:
            if name not in self._watchers:
                watcher.writer.close()

    async def poll(self, to_host: asyncio.StreamWriter, name: str, call_id: str, **_: object) -> Message:
        changes, reply = await self._find(name).poll(call_id)
        to_host.write(changes)
        return reply

    async def remove(self, name: str, is_repeat: bool = False, **_: object) -> Message:
        if name in self._watchers or not is_repeat:
            self._find(name).writer.close()
            del self._watchers[name]
        return OK

    def _find(self, name: str) -> _Watcher:
        if name not in self._watchers:
            raise CallError("not_found", "there is no such watcher")
        return self._watchers[name]
