"""The SDK's logic for commands: starting one, and following its events across broken connections."""

import json
import os
import time
from binascii import a2b_base64
from collections import deque
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote

from space.client.http import Http, error_from, once
from space.client.sandboxes import OUTLAST_OUTAGE_S, given, path_of
from space.client.transport import Reply
from space.client.values import Argv, CommandOptions, Output, Result
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.limits import MIB

MAX_RESULT_BYTES = 256 * MIB
"""For each stream. A guest chooses how much it writes, and must not be able to fill the caller's memory."""


class Events:
    """Reads one response's server-sent events."""

    def __init__(self, reply: Reply) -> None:
        self.close = reply.close
        self._read = reply.read
        self._whole: deque[bytes] = deque()
        self._rest = b""

    async def next(self) -> dict[str, Any] | None:
        """The event's data, with its `id` if it has one; None at the end of the response."""
        while True:
            while self._whole:
                fields = dict(line.partition(b": ")[::2] for line in self._whole.popleft().split(b"\n"))
                if b"data" in fields:
                    event: dict[str, Any] = json.loads(fields[b"data"])
                    return event | {"id": fields[b"id"].decode()} if b"id" in fields else event
            if not (part := await self._read()):
                return None
            *whole, self._rest = (self._rest + part).split(b"\n\n")
            self._whole += whole


class Command:
    def __init__(self, http: Http, sandbox_id: str, process_id: str) -> None:
        self.id = process_id
        self._http = http
        self._path = f"{path_of(sandbox_id)}/processes/{quote(process_id, safe='')}"
        self._events: Events | None = None
        self._last_event_id: str | None = None
        self._exit: dict[str, Any] | None = None
        self._result: Result | None = None
        self._truncated = False

    @classmethod
    async def start(
        cls, http: Http, sandbox_id: str, argv: Argv, options: CommandOptions, *, attached: bool
    ) -> Self:
        body = given(options, CommandOptions.__optional_keys__)
        words = ["/bin/sh", "-c", argv] if isinstance(argv, str) else [os.fspath(word) for word in argv]
        body |= {"command": words, "stream": True}
        if "cwd" in body:
            body["cwd"] = os.fspath(body["cwd"])
        if isinstance(body.get("timeout"), int | float):
            body["timeout"] = f"{body['timeout']:.6f}s"
        events = Events(
            await http.open("POST", f"{http.address.url}{path_of(sandbox_id)}/commands", body, once())
        )
        try:
            with http.reaching():
                if not (first := await events.next()):
                    raise ServiceUnavailable("the server hung up before it named the command")
        except BaseException:
            await events.close()
            raise
        command = cls(http, sandbox_id, first["command"]["process_id"])
        command._events = events
        if not attached:
            await command.detach()
        return command

    @classmethod
    async def run(cls, http: Http, sandbox_id: str, argv: Argv, options: CommandOptions) -> Result:
        command = await cls.start(http, sandbox_id, argv, options, attached=True)
        try:
            return await command.wait()
        except BaseException as error:
            await command.detach()
            if not isinstance(error, Exception):  # Interrupted or cancelled: as subprocess.run does.
                with suppress(SpaceError):
                    await command.kill()
            raise

    async def read(self) -> Output | None:
        """The next piece of output, or None once the process has exited."""
        while not self._exit:
            event = await self._next_event()
            self._last_event_id = event.get("id", self._last_event_id)
            match event["type"]:
                case "stdout" | "stderr":
                    return Output(event["type"], a2b_base64(event["data_base64"]))
                case "resync_required":
                    self._truncated = True
                case "process_exited":
                    self._exit = event
                    await self._finish_reading()
        return None

    async def wait(self) -> Result:
        """With whatever output has not been read."""
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        while output := await self.read():
            room = MAX_RESULT_BYTES - len(kept[output.stream])
            kept[output.stream] += output.data[:room]
            self._truncated |= len(output.data) > room
        assert self._exit
        self._result = self._result or Result(
            self._exit["exit_code"],
            self._exit["status"],
            self._exit["reason"],
            self._truncated,
            bytes(kept["stdout"]),
            bytes(kept["stderr"]),
        )
        return self._result

    async def signal(self, number: int) -> None:
        await self._http.call("POST", f"{self._path}:signal", {"signal": number}, retry=False)

    async def kill(self) -> None:
        await self._http.call("POST", f"{self._path}:kill")

    async def detach(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.close()

    async def _next_event(self) -> dict[str, Any]:
        deadline = None
        while True:
            try:
                self._events = self._events or await self._attach()
                with self._http.reaching():
                    event = await self._events.next()
                if not event:
                    raise ServiceUnavailable("the server ended the stream early")
                if event["type"] == "error":
                    raise error_from(event)
                return event
            except ServiceUnavailable:
                await self.detach()
                deadline = deadline or time.monotonic() + OUTLAST_OUTAGE_S
                if time.monotonic() > deadline:
                    raise
                await self._http.transport.sleep(0.2)
            except BaseException:
                await self.detach()
                raise

    async def _attach(self) -> Events:
        attach = (await self._http.call("POST", f"{self._path}:attach"))["attach"]
        headers = {"Authorization": f"Bearer {attach['token']}"}
        if self._last_event_id:
            headers["Last-Event-ID"] = self._last_event_id
        url = attach["events_url"]
        origin = self._http.address.data_plane_url if url.startswith("/") else ""
        return Events(await self._http.open("GET", origin + url, headers=headers))

    async def _finish_reading(self) -> None:
        """A response that is read to its end leaves its connection fit for the next request."""
        with suppress(ServiceUnavailable), self._http.reaching():
            while self._events and await self._events.next():
                pass
        await self.detach()
