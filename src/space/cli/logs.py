"""The command that prints what a sandbox's commands have printed."""

import sys
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeVar

import typer

from space.cli import ssh_proxy, values
from space.cli.command_names import elapsed, outcome, process_id_of, short_id
from space.cli.lookup import id_of, open_http
from space.cli.sandboxes import One
from space.cli.terminal_text import TerminalFilter
from space.client import history
from space.client.history import MAX_WAIT_S, CommandInfo, OutputPage, command_line
from space.client.http import MAX_OUTAGE_S, Http
from space.client.sandboxes import path_of
from space.client.transport import finish
from space.model.errors import NOT_SAVED, Conflict, NotFound, ServiceUnavailable
from space.model.limits import MIB
from space.model.text import printable

T = TypeVar("T")

app = typer.Typer()

_LIST_EVERY_S = 0.5
# A list is not of one moment: a command may end after its entry was made, and before a later entry's.
_LIST_OVERLAP = timedelta(seconds=5)
_ENDED_STATES = ("stopped", "failed")
_RESET_COLOURS = "\x1b[0m"


@app.command()
def logs(
    sandbox: One,
    command: Annotated[
        str | None,
        typer.Argument(metavar="[ID]", help="A command's id, from `space ps -a`. By default, all."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing what comes.")] = False,
    tail: Annotated[
        str, typer.Option("--tail", "-n", metavar="N", help="Only the last N lines of each command.")
    ] = "all",
    since: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Only the commands that ran in the last 10m, 2h, ..."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Pass escape sequences to a terminal too.")] = False,
) -> None:
    """Print the output of a sandbox's commands, or of one. It is not woken."""
    if tail != "all" and not (tail.isascii() and tail.isdigit() and len(tail) < 10):
        raise typer.BadParameter("give a number of lines, or all", param_hint="--tail")
    if command is not None and since is not None:
        raise typer.BadParameter("it chooses commands, so it cannot go with an id", param_hint="--since")
    since_s, sandbox_id = values.seconds(since, "--since"), id_of(sandbox)
    with open_http() as http:
        reader = _Reader(http, sandbox_id, None if tail == "all" else int(tail), follow, _Printer(raw))
        try:
            if command is None:
                reader.print_all(datetime.now(UTC) - timedelta(seconds=since_s) if since_s else None)
            else:
                reader.print_one(process_id_of(http, sandbox_id, command))
        finally:
            reader.printer.end_output()


class _Printer:
    """Sends output to the stream that it came from, and its own notes to standard error."""

    def __init__(self, is_raw: bool) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        self._filters = {
            name: TerminalFilter() for name, stream in self._streams.items() if stream.isatty() and not is_raw
        }
        self._is_mid_line = False

    def output(self, stream: str, data: bytes) -> None:
        self._write(stream, self._filters[stream].feed(data).encode() if stream in self._filters else data)
        if stream == "stderr" or self._streams[stream].isatty():
            self._is_mid_line = not data.endswith(b"\n")

    def end_output(self) -> None:
        for name, each in self._filters.items():
            self._write(name, (each.feed(b"", is_last=True) + _RESET_COLOURS).encode())

    def note(self, text: str) -> None:
        self.end_output()
        self._write("stderr", ("\n" * self._is_mid_line + printable(text) + "\n").encode())
        self._is_mid_line = False

    def _write(self, stream: str, data: bytes) -> None:
        self._streams[stream].buffer.write(data)
        self._streams[stream].buffer.flush()


@dataclass
class _Progress:
    offset: int
    outcome: str = ""


@dataclass
class _Reader:
    http: Http
    sandbox_id: str
    tail_lines: int | None
    follows: bool
    printer: _Printer
    _progress: dict[str, _Progress] = field(default_factory=dict)
    _headed_id: str | None = None

    def print_one(self, process_id: str) -> None:
        command = self._call(lambda: history.get_command(self.http, self.sandbox_id, process_id))
        offset = self._print_output(command, self._first_offset(command))
        while self.follows and not (command.is_output_complete and offset >= command.output_bytes):
            page = self._print_page(process_id, offset, MAX_WAIT_S)
            command, offset = page.command, page.next_offset

    def print_all(self, since: datetime | None) -> None:
        """Prints the commands oldest first. If it follows, it goes on until the sandbox ends."""
        is_first = True
        while True:
            try:
                since = self._print_changes(since, is_first)
                if not self.follows:
                    return
                state = self._call(lambda: self.http.call("GET", path_of(self.sandbox_id)))["state"]
                if state in _ENDED_STATES:
                    self._print_changes(since, False)
                    self.printer.note(f"space: the sandbox is {state}")
                    return
            except NotFound:
                if is_first:
                    raise
                self.printer.note("space: the sandbox was deleted")
                return
            is_first = False
            time.sleep(_LIST_EVERY_S)

    def _print_changes(self, since: datetime | None, is_first: bool) -> datetime | None:
        """Returns the `since` of the next round. It is by the guest's clock, which may be behind ours."""
        listed = self._call(lambda: history.list_commands(self.http, self.sandbox_id, since=since))
        for command in reversed(listed):
            try:
                self._print_change(command, is_first)
            except NotFound:  # It has just left the history.
                continue
        times = [each.ended_at or each.started_at for each in listed]
        latest = min(max(times), datetime.now(UTC)) - _LIST_OVERLAP if times else None
        return max(filter(None, (latest, since)), default=None)

    def _print_change(self, command: CommandInfo, is_first: bool) -> None:
        if not (progress := self._progress.get(command.id)):
            progress = self._progress[command.id] = _Progress(self._first_offset(command) if is_first else 0)
            self._print_heading(command)
        if command.command[:1] == [ssh_proxy.SERVE]:  # Its output is the encrypted connection.
            progress.offset = command.output_bytes
        if progress.offset < command.output_bytes:
            self._print_heading(command)
        if not command.saved_at:  # A rollback can shorten the output. A saved copy may only be behind.
            progress.offset = min(progress.offset, command.output_bytes)
        progress.offset = self._print_output(command, progress.offset)
        if command.state != "running" and progress.outcome != outcome(command):
            progress.outcome = outcome(command)
            time_taken = f" after {elapsed(command)}" if command.ended_at else ""
            self.printer.note(f"<== {short_id(command.id)} {progress.outcome}{time_taken}")
            self._headed_id = None

    def _print_heading(self, command: CommandInfo) -> None:
        if self._headed_id != command.id:
            self._headed_id, at = command.id, f"{command.started_at.astimezone():%Y-%m-%d %H:%M:%S}"
            self.printer.note(f"==> {short_id(command.id)} {at} $ {command_line(command.command)}")

    def _print_output(self, command: CommandInfo, offset: int) -> int:
        """Prints at least as far as the command had written. Returns the next offset."""
        while offset < command.output_bytes:
            page = self._print_page(command.id, offset)
            offset = page.next_offset
            if offset >= page.command.output_bytes:
                break
        return offset

    def _print_page(self, process_id: str, offset: int, wait_s: float = 0) -> OutputPage:
        page = self._read(process_id, offset, wait_s)
        for stream, at, data in page.chunks:
            self._print_gap(page.command, at - offset)
            self.printer.output(stream, data)
            offset = at + len(data)
        self._print_gap(page.command, page.next_offset - offset)
        return page

    def _print_gap(self, command: CommandInfo, size: int) -> None:
        if size > 0:
            why = "are not in the saved history" if command.saved_at else "are no longer kept"
            self.printer.note(f"space: {size} bytes of output {why}")

    def _first_offset(self, command: CommandInfo) -> int:
        """Searches backwards for the start of the last `tail_lines` lines."""
        if not self.tail_lines:
            return 0 if self.tail_lines is None else command.output_bytes
        wanted, end = self.tail_lines, command.output_bytes - 1  # A final newline begins no line.
        while end > 0:
            start = max(end - MIB, 0)
            if not (chunks := self._read_range(command.id, start, end)):
                break
            for _, at, data in reversed(chunks):
                position = len(data)
                while (position := data.rfind(b"\n", 0, position)) >= 0:
                    if not (wanted := wanted - 1):
                        return at + position + 1
            end = start
        return 0

    def _read_range(self, process_id: str, start: int, end: int) -> list[history.OutputChunk]:
        chunks: list[history.OutputChunk] = []
        while start < end:
            page = self._read(process_id, start)
            chunks += [
                each._replace(data=each.data[: end - each.offset])
                for each in page.chunks
                if each.offset < end
            ]
            start, end = page.next_offset, min(end, page.command.output_bytes)
        return chunks

    def _read(self, process_id: str, offset: int, wait_s: float = 0) -> OutputPage:
        return self._call(lambda: history.read_output(self.http, self.sandbox_id, process_id, offset, wait_s))

    def _call(self, request: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A follower waits through a restart of the server, and the moment between a crash and its record."""
        deadline = None
        while True:
            try:
                return finish(request())
            except (ServiceUnavailable, Conflict) as error:
                if not deadline or error.details.get("reason") == NOT_SAVED:  # Then it waits for a wake.
                    deadline = time.monotonic() + MAX_OUTAGE_S
                if not self.follows or time.monotonic() > deadline:
                    raise
                time.sleep(_LIST_EVERY_S)
