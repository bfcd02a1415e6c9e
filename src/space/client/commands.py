"""The SDK's logic for commands: starting one, and following its events across broken connections."""

import os
import time
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, Self
from urllib.parse import quote

from space.client.blocking import Blocking, blocking
from space.client.frames import ACCEPT, Frames, reader_for
from space.client.http import MAX_OUTAGE_S, Http, error_from, once, read_json
from space.client.input import InputSocket
from space.client.options import Argv, CommandOptions, given, to_argv
from space.client.results import Output, Result
from space.client.sandboxes import path_of
from space.client.sse import Events
from space.client.transport import finish
from space.model.errors import Conflict, NotFound, ServiceUnavailable, SpaceError, Unauthorized
from space.model.frames import MEDIA_TYPE
from space.model.limits import MIB

MAX_RESULT_BYTES = 256 * MIB
"""The limit for each stream. A guest must not be able to fill the caller's memory with output."""


class AsyncProcess:
    def __init__(self, http: Http, sandbox_id: str, process_id: str) -> None:
        self.id = process_id
        self._http = http
        self._sandbox_path = path_of(sandbox_id)
        self._path = f"{self._sandbox_path}/processes/{quote(process_id, safe='')}"
        self._events: Frames | Events | None = None
        self._last_event_id: str | None = None
        self._exit: dict[str, Any] | None = None
        self._result: Result | None = None
        self._truncated = False
        self._input = InputSocket(http, self._new_attach)
        # A socket of its own, so that a resize does not wait behind input that the command is not reading.
        self._resizes = InputSocket(http, self._new_attach)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if output := await self._read():
            return output
        raise StopAsyncIteration

    async def wait(self) -> Result:
        """Waits for the exit. The result holds whatever output has not been iterated over."""
        # Unlike a bytearray, a BytesIO gives bytes without a copy.
        kept = {"stdout": BytesIO(), "stderr": BytesIO()}
        while output := await self._read():
            room = MAX_RESULT_BYTES - kept[output.stream].tell()
            kept[output.stream].write(output.data[:room])
            self._truncated |= len(output.data) > room
        assert self._exit
        self._result = self._result or Result(
            self._exit["exit_code"],
            self._exit["status"],
            self._exit["reason"],
            self._truncated,
            kept["stdout"].getvalue(),
            kept["stderr"].getvalue(),
        )
        return self._result

    async def signal(self, number: int) -> None:
        """Sends a signal to the command's process group."""
        await self._http.call("POST", f"{self._path}:signal", {"signal": number}, retry=False)

    async def kill(self) -> None:
        """Kills the command and all its descendants."""
        await self._http.call("POST", f"{self._path}:kill")

    async def write(self, data: str | bytes) -> None:
        """Returns once it has taken the data. As with a pipe, much input needs its output read meanwhile."""
        await self._input.write(data.encode() if isinstance(data, str) else data)

    async def close_stdin(self) -> None:
        """Ends the command's input. On a terminal, this is Ctrl-D."""
        await self._input.control(type="close_stdin")

    async def resize(self, columns: int, rows: int) -> None:
        await self._resizes.control(type="resize", cols=columns, rows=rows)

    async def detach(self) -> None:
        """Stops reading, so that the process is no longer held to this reader's pace."""
        await self._stop_reading()
        await self._input.close()
        await self._resizes.close()

    async def _read(self) -> Output | None:
        """Returns the next piece of output, or None once the process has exited."""
        while not self._exit:
            event = await self._next_event()
            self._last_event_id = event.get("id", self._last_event_id)
            match event["type"]:
                case "stdout" | "stderr" if "data" in event:
                    return Output(event["type"], event["data"])
                case "stdout" | "stderr":
                    return Output(event["type"], a2b_base64(event["data_base64"], strict_mode=True))
                case "resync_required":
                    self._truncated = True
                case "process_exited":
                    self._exit = event
                    await self._finish_reading()
                case "closed" if event["reason"] == "revoked":
                    await self.detach()
                    raise Unauthorized("the command's session has been revoked")
        return None

    async def _feed(self, data: str | bytes) -> None:
        try:
            await self.write(data)
            await self.close_stdin()
        except SpaceError:
            if not self._exit:  # It would wait for the rest for ever.
                await self.kill()
                raise
        finally:
            await self._input.close()

    async def _stop_reading(self) -> None:
        events, self._events = self._events, None
        if events:
            await events.close()

    async def _next_event(self) -> dict[str, Any]:
        deadline, has_broken = None, False
        while True:
            try:
                self._events = self._events or await self._attach()
                if not (event := await self._events.next()):
                    raise ServiceUnavailable("the server ended the stream early")
                if event["type"] == "error":
                    raise error_from(event)
                return event
            except ServiceUnavailable:
                await self._stop_reading()
                deadline, has_broken = deadline or time.monotonic() + MAX_OUTAGE_S, True
                if time.monotonic() > deadline:
                    raise
                await self._http.transport.sleep(0.2)
            except Conflict as error:
                await self._stop_reading()
                if not has_broken or not _is_dormant(error.details.get("state")):
                    raise
                await self._wait_awake(error.details["state"])
                deadline = None
            except BaseException:
                await self._stop_reading()
                raise

    async def _wait_awake(self, state: str) -> None:
        """Waits for a wake, as an unbroken stream would. It polls, since each attach counts as activity."""
        with suppress(NotFound, ServiceUnavailable):
            while _is_dormant(state):
                await self._http.transport.sleep(1)
                state = (await self._http.call("GET", self._sandbox_path))["state"]

    async def _attach(self) -> Frames | Events:
        after = {"Last-Event-ID": self._last_event_id} if self._last_event_id else {}
        return reader_for(await self._http.events(await self._new_attach(), ACCEPT | after))

    async def _new_attach(self) -> dict[str, Any]:
        return dict((await self._http.call("POST", f"{self._path}:attach"))["attach"])

    async def _finish_reading(self) -> None:
        """A response that is read to its end leaves its connection fit for the next request."""
        with suppress(ServiceUnavailable):
            while self._events and await self._events.next():
                pass
        await self.detach()


class Process(Blocking[AsyncProcess]):
    """A command in a sandbox. Iterating gives its output as it comes."""

    wait = blocking(AsyncProcess.wait)
    signal = blocking(AsyncProcess.signal)
    kill = blocking(AsyncProcess.kill)
    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    resize = blocking(AsyncProcess.resize)
    detach = blocking(AsyncProcess.detach)

    def __init__(self, twin: AsyncProcess) -> None:
        super().__init__(twin)
        self.id = twin.id

    def __iter__(self) -> Iterator[Output]:
        while output := finish(self._twin._read()):
            yield output


async def start(
    http: Http,
    sandbox_id: str,
    argv: Argv,
    options: CommandOptions,
    *,
    attached: bool,
    expects_input: bool = True,
) -> AsyncProcess:
    """Unless it `expects_input`, a command that could get some has no WebSocket until the first write."""
    body = given(options, CommandOptions.__optional_keys__)
    body["command"] = to_argv(argv)
    if "cwd" in body:
        body["cwd"] = os.fspath(body["cwd"])
    if isinstance(body.get("timeout"), int | float):
        body["timeout"] = f"{body['timeout']:.6f}s"
    if size := body.pop("pty", None):
        columns, rows = (80, 24) if size is True else size
        body["pty"] = {"cols": columns, "rows": rows}
    url = f"{http.address.url}{path_of(sandbox_id)}/commands"
    if not (body.get("stdin") or size):
        reply = await http.open("POST", url, body | {"stream": True}, once() | ACCEPT)
    else:
        # Never server-sent events, which would start the command with its input closed.
        accept = {} if expects_input or size else {"Accept": MEDIA_TYPE}
        reply = await http.open("POST", url, body, once() | accept)
        if reply.headers.get("content-type") != MEDIA_TYPE:
            return await _start_session(http, sandbox_id, await read_json(reply), attached=attached)
    events = reader_for(reply)
    try:
        if not (first := await events.next()):
            raise ServiceUnavailable("the server hung up before it named the command")
    except BaseException:
        await events.close()
        raise
    command = AsyncProcess(http, sandbox_id, first["command"]["process_id"])
    command._events = events
    if not attached:
        await command.detach()
    return command


async def _start_session(
    http: Http, sandbox_id: str, created: dict[str, Any], *, attached: bool
) -> AsyncProcess:
    command = AsyncProcess(http, sandbox_id, created["process_id"])
    await command._input.open(created["attach"])
    if attached:
        command._events = reader_for(await http.events(created["attach"], ACCEPT))
    return command


async def run(
    http: Http, sandbox_id: str, argv: Argv, options: CommandOptions, data: str | bytes | None
) -> Result:
    command = await start(http, sandbox_id, argv, {**options, "stdin": data is not None}, attached=True)
    try:
        wait_fed = None if data is None else http.transport.spawn(command._feed(data))
        result = await command.wait()
        if wait_fed:
            await wait_fed()
        return result
    except BaseException as error:
        await command.detach()
        if not isinstance(error, Exception):  # Interrupted or cancelled: as subprocess.run does.
            with suppress(SpaceError):
                await command.kill()
        raise


def _is_dormant(state: str | None) -> bool:
    from space.model.lifecycle import DORMANT  # Here, since only a broken stream needs it.

    return state in DORMANT
