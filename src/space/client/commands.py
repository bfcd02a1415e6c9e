"""The SDK's logic for commands: starting one, and following its events across broken connections."""

import time
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any, Self

from space.client import history, signals
from space.client.blocking import Blocking, blocking
from space.client.frames import ACCEPT, Frames, reader_for
from space.client.http import MAX_OUTAGE_S, Http, error_from, once, read_json
from space.client.input import InputSocket
from space.client.options import Argv, CommandOptions, Duration, given, to_argv
from space.client.paths import guest_path
from space.client.results import Output, OutputSoFar, Result, WaitTimedOut
from space.client.sandboxes import path_of
from space.client.sse import Events
from space.client.transport import finish
from space.client.urls import quoted
from space.model.durations import parse_duration
from space.model.errors import (
    NOT_SAVED,
    Conflict,
    InvalidRequest,
    NotFound,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)
from space.model.frames import MEDIA_TYPE
from space.model.limits import MIB

MAX_RESULT_BYTES = 256 * MIB
"""The limit for each stream. A guest must not be able to fill the caller's memory with output."""


class AsyncProcess:
    def __init__(self, http: Http, sandbox_id: str, process_id: str) -> None:
        self.id = process_id
        self._http = http
        self._sandbox_id = sandbox_id
        self._sandbox_path = path_of(sandbox_id)
        self._path = f"{self._sandbox_path}/processes/{quoted(process_id)}"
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

    async def wait(self, timeout: Duration | None = None) -> Result:  # noqa: ASYNC109
        """Waits for the exit. The result holds whatever output has not been iterated over.

        After `timeout` it raises WaitTimedOut. The command runs on, and you can wait for it again.
        """
        if timeout is not None and not self._exit:
            await self._wait_exited(_seconds(timeout))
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

    async def poll(self) -> int | None:
        """Returns the exit code, or None while the command runs."""
        return _exit_code_of(await self.info())

    async def info(self) -> history.CommandInfo:
        """Returns the command's entry in the sandbox's history."""
        return await history.get_command(self._http, self._sandbox_id, self.id)

    async def output(self, offset: int = 0) -> OutputSoFar:
        """Returns the output so far, from that byte on. A negative offset counts from the end.

        It waits for nothing, and takes nothing from `wait` or from iterating.
        """
        kept, room = {"stdout": BytesIO(), "stderr": BytesIO()}, MAX_RESULT_BYTES
        end, truncated = None, False
        while end is None or (offset < end and room > 0):
            page = await history.read_output(self._http, self._sandbox_id, self.id, offset)
            room -= sum(kept[chunk.stream].write(chunk.data) for chunk in page.chunks)
            # Only as far as there was at first, or a busy command would keep this from returning.
            end = min(page.command.output_bytes, page.command.output_bytes if end is None else end)
            offset, truncated = page.next_offset, truncated or page.truncated
        return OutputSoFar(
            offset, truncated or offset < end, kept["stdout"].getvalue(), kept["stderr"].getvalue()
        )

    async def signal(self, number: int) -> None:
        """Sends a signal to the command's process group."""
        await self._http.call(
            "POST", f"{self._path}:signal", {"signal": signals.guest_number(number)}, retry=False
        )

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

    async def _wait_exited(self, timeout_s: float) -> None:
        deadline, outage_ends_at, may_wake = time.monotonic() + timeout_s, None, True
        await self._stop_reading()  # Or the command would wait for this reader. The sandbox keeps its output.
        while True:
            wait_s = 0 if may_wake else max(deadline - time.monotonic(), 0)
            try:
                info = await history.get_command(self._http, self._sandbox_id, self.id, wait_s)
            except ServiceUnavailable:
                outage_ends_at = outage_ends_at or time.monotonic() + MAX_OUTAGE_S
                if time.monotonic() > min(deadline, outage_ends_at):
                    raise
                continue
            except Conflict as error:
                if error.details.get("reason") != NOT_SAVED:
                    raise
                info = None
                await self._http.transport.sleep(min(wait_s, 1))
            if info and _exit_code_of(info) is not None:
                return
            is_asleep = not info or info.saved_at
            if time.monotonic() >= deadline:
                why = "its sandbox is not running" if is_asleep else "it is still running"
                raise WaitTimedOut(f"the wait for the command timed out after {timeout_s:g} s; {why}")
            if may_wake and is_asleep:
                # As an attach would, this wakes the sandbox if its policy allows.
                with suppress(Conflict, ServiceUnavailable):
                    await self._http.call("GET", self._path)
            outage_ends_at, may_wake = None, False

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
    poll = blocking(AsyncProcess.poll)
    info = blocking(AsyncProcess.info)
    output = blocking(AsyncProcess.output)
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
    shell: str | None = None,
) -> AsyncProcess:
    """Unless it `expects_input`, a command that could get some has no WebSocket until the first write."""
    body = given(options, CommandOptions.__optional_keys__)
    body["command"] = to_argv(argv)
    if shell is not None:
        body["shell"] = shell
    if "cwd" in body:
        body["cwd"] = guest_path(body["cwd"])
    if isinstance(body.get("timeout"), int | float):
        body["timeout"] = f"{body['timeout']:.6f}s"
    if size := body.pop("pty", None):
        columns, rows = (80, 24) if size is True else size
        body["pty"] = {"cols": columns, "rows": rows}
    starting = _start(http, sandbox_id, body, attached=attached, expects_input=expects_input)
    return await http.transport.acquire(starting, _abandon)


async def _start(
    http: Http, sandbox_id: str, body: dict[str, Any], *, attached: bool, expects_input: bool
) -> AsyncProcess:
    url = f"{http.address.url}{path_of(sandbox_id)}/commands"
    if not (body.get("stdin") or "pty" in body):
        reply = await http.open("POST", url, body | {"stream": True}, once() | ACCEPT)
    else:
        # Never server-sent events, which would start the command with its input closed.
        accept = {} if expects_input or "pty" in body else {"Accept": MEDIA_TYPE}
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
    http: Http,
    sandbox_id: str,
    argv: Argv,
    options: CommandOptions,
    data: str | bytes | None,
    shell: str | None = None,
) -> Result:
    command = await start(
        http, sandbox_id, argv, {**options, "stdin": data is not None}, attached=True, shell=shell
    )
    try:
        wait_fed = None if data is None else http.transport.spawn(command._feed(data))
        result = await command.wait()
        if wait_fed:
            await wait_fed()
        return result
    except Exception:
        await command.detach()
        raise
    except BaseException:  # Interrupted or cancelled: as subprocess.run does.
        with http.transport.shield():
            await _abandon(command)
        raise


async def _abandon(command: AsyncProcess) -> None:
    await command.detach()
    with suppress(SpaceError):
        await command.kill()


def _seconds(length: Duration) -> float:
    """As in `subprocess`, a time that has passed already is no error."""
    if isinstance(length, str):
        try:
            return parse_duration(length, may_be_zero=True)
        except ValueError as error:
            raise InvalidRequest(f"timeout: {error}", field="timeout") from None
    return max(0.0, length if isinstance(length, int | float) else length.total_seconds())


def _exit_code_of(info: history.CommandInfo) -> int | None:
    if info.state == "lost":
        raise NotFound("the command was lost: its sandbox was stopped or rolled back, or it crashed")
    return info.exit_code


def _is_dormant(state: str | None) -> bool:
    from space.model.lifecycle import DORMANT  # Here, since only a broken stream needs it.

    return state in DORMANT
