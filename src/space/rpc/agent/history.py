"""The calls that look at a guest's commands, their output and what they left running."""

import asyncio
import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from space.guest import protocol
from space.guest.protocol import Op
from space.model.errors import GuestError
from space.rpc.agent.calls import REPLY_TIMEOUT_S, CallConnection, unexpected_reply
from space.rpc.agent.client import AgentClient
from space.rpc.agent.replies import BackgroundProcess, CommandEntry, Ok, OutputEvent

MAX_WAIT_S = protocol.HEARTBEAT_S
"""For one call, which has no heartbeats."""

_MAX_LIST_BYTES = 32 * 1024 * 1024
_PIECE_OVERHEAD_BYTES = 40
_REPORTS_PER_TURN = 16


class OutputPiece(NamedTuple):
    stream: Literal["stdout", "stderr"]
    offset: int
    data: bytes


class CommandReport(NamedTuple):
    entry: CommandEntry
    output: list[OutputPiece]

    def size_bytes(self) -> int:
        """The entry counts as JSON, in which a character can take 12 bytes."""
        output_bytes = sum(len(piece.data) + _PIECE_OVERHEAD_BYTES for piece in self.output)
        return len(json.dumps(self.entry.model_dump())) + output_bytes


@dataclass(frozen=True)
class HistoryQuery:
    limit: int
    before: str | None = None
    """A process id."""
    since: float | None = None
    """Leaves out the commands that had ended by this time, and could print no more."""
    only_running: bool = False


@dataclass(frozen=True)
class HistoryClient:
    _agent: AgentClient

    async def list_commands(self, query: HistoryQuery) -> list[CommandEntry]:
        reports: dict[str, CommandReport] = {}
        if not await self.collect(query, reports, _MAX_LIST_BYTES):
            raise GuestError(f"the list exceeds {_MAX_LIST_BYTES} bytes")
        return [report.entry for report in reports.values()]

    async def collect(
        self, query: HistoryQuery, into: dict[str, CommandReport], max_bytes: int, *, with_tails: bool = False
    ) -> bool:
        """Adds commands by id, newest first, so a caller that stops waiting keeps those that have come.

        Returns False if it stopped at `max_bytes`.
        """
        bounds = (protocol.MAX_TAIL_PIECES, protocol.TAIL_BYTES) if with_tails else (0, 0)

        async def read(call: CallConnection) -> bool:
            before, count, room = query.before, 0, max_bytes
            try:
                async with self._agent.timeouts.after(REPLY_TIMEOUT_S):
                    while report := await _read_report(call, *bounds):
                        if count == query.limit or (before and report.entry.process_id >= before):
                            raise unexpected_reply()
                        if (room := room - report.size_bytes()) < 0:
                            return False
                        before, count = report.entry.process_id, count + 1
                        into[before] = report
                        if count % _REPORTS_PER_TURN == 0:
                            await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.
            except TimeoutError:
                raise GuestError("timed out: the sandbox's agent did not finish its list") from None
            return True

        return await self._agent.call_with_retry(
            Op.LIST_COMMANDS, read, version=3, with_tails=with_tails, **vars(query)
        )

    async def get_command(self, process_id: str, offset: int | None, wait_s: float) -> CommandReport:
        """Waits for the command's end. With an offset, it waits for output from there on, and returns it."""

        async def read(call: CallConnection) -> CommandReport:
            try:
                async with self._agent.timeouts.after(REPLY_TIMEOUT_S + MAX_WAIT_S):
                    report = await _read_report(call, protocol.MAX_PAGE_PIECES, protocol.MAX_PAGE_BYTES)
            except TimeoutError:
                raise GuestError("timed out: the sandbox's agent did not finish its reply") from None
            if not report or (report.output and report.output[0].offset < (offset or 0)):
                raise unexpected_reply()
            return report

        return await self._agent.call_with_retry(
            Op.GET_COMMAND,
            read,
            version=3,
            process_id=process_id,
            offset=offset,
            wait_s=min(wait_s, MAX_WAIT_S),
        )

    async def list_background(self, after_pid: int, limit: int) -> list[BackgroundProcess]:
        return await self._agent.call_with_retry(
            Op.LIST_BACKGROUND,
            lambda call: call.gather(BackgroundProcess, limit),
            version=3,
            after_pid=after_pid,
            limit=limit,
        )


async def _read_report(call: CallConnection, max_pieces: int, max_bytes: int) -> CommandReport | None:
    """Reads pieces of output, in order, and then their command. Returns None at the end of a list."""
    pieces: list[OutputPiece] = []
    end = 0
    while isinstance(reply := await call.receive(), OutputEvent):
        max_bytes -= len(reply.data)
        if len(pieces) == max_pieces or max_bytes < 0 or reply.event_id < end or not reply.data:
            raise unexpected_reply()
        pieces.append(OutputPiece(reply.stream, reply.event_id, reply.data))
        end = reply.event_id + len(reply.data)
    if isinstance(reply, CommandEntry) and end <= reply.output_bytes:
        return CommandReport(reply, pieces)
    if isinstance(reply, Ok) and not pieces:
        return None
    raise unexpected_reply()
