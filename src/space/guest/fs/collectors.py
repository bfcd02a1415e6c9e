"""Watches that outlast a connection, and so a suspension. Each is an errand that the agent asks."""

import asyncio
import json
import socket

from space.guest import protocol
from space.guest.fs.operations import FileOperations
from space.guest.protocol import OK, Message, Refusal, encode_message

MAX_COLLECTORS = 64


class _Collector:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self._reader = reader
        self._turn = asyncio.Lock()
        self._last: tuple[str | None, asyncio.Future[tuple[bytes, Message]]] | None = None

    async def take(self, call_id: str | None) -> tuple[bytes, Message]:
        """Its changes as frames, and its answer. A call that a save has cut gets the same again."""

        async def take() -> tuple[bytes, Message]:
            *changes, answer = await self.ask(b"?")
            return b"".join(map(encode_message, changes)), answer

        if not (call_id and self._last and self._last[0] == call_id):
            self._last = call_id, asyncio.ensure_future(take())
        assert self._last
        # Whole, even if the host hangs up, or the next question would get the rest of this answer.
        return await asyncio.shield(self._last[1])

    async def ask(self, question: bytes) -> list[Message]:
        """Its changes, and then its answer."""
        heard: list[Message] = []
        async with self._turn:
            self.writer.write(question)
            while not heard or heard[-1]["type"] in ("change", "heartbeat"):
                try:
                    _, payload = await protocol.read_frame(self._reader, protocol.MAX_REPLY_BYTES)
                except (EOFError, OSError):
                    return [Refusal("not_found", "the watcher has ended").reply]
                heard.append(json.loads(payload))
        return [message for message in heard if message["type"] != "heartbeat"]


class Collectors:
    def __init__(self, errands: FileOperations) -> None:
        self._errands = errands
        self._open: dict[str, _Collector] = {}
        self._opening = 0

    async def open(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        if request["name"] in self._open:  # A save cut the first answer.
            return OK
        if len(self._open) + self._opening >= MAX_COLLECTORS:
            raise Refusal("rate_limited", f"the sandbox already has {MAX_COLLECTORS} watchers")
        self._opening += 1
        try:
            return await self._start(request)
        finally:
            self._opening -= 1

    async def _start(self, request: Message) -> Message:
        ours, theirs = socket.socketpair()
        with theirs:
            self._errands.run(request | {"call": "collect"}, theirs.fileno())
        collector = _Collector(*await asyncio.open_unix_connection(sock=ours))
        try:
            if (answer := (await collector.ask(b""))[-1]) == OK:
                self._open[request["name"]] = collector
            return answer
        finally:
            if request["name"] not in self._open:
                collector.writer.close()

    async def take(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        changes, answer = await self._find(request["name"]).take(request.get("call_id"))
        writer.write(changes)
        return answer

    async def close(self, request: Message, writer: asyncio.StreamWriter) -> Message:
        if request["name"] in self._open or not request.get("is_repeat"):
            self._find(request["name"]).writer.close()
            del self._open[request["name"]]
        return OK

    def _find(self, name: str) -> _Collector:
        if name not in self._open:
            raise Refusal("not_found", "there is no such watcher")
        return self._open[name]
