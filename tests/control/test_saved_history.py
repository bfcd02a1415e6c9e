"""The copy of a guest's history: what it costs an operation and the database, and how it is read."""

import asyncio
import json
import socket
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.api.schemas.commands import OutputPage
from space.control.db import saved_commands
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.reconciler.history import save_history
from space.control.records.operations import OperationCause
from space.control.services.commands import CommandService
from space.guest import protocol
from space.guest.protocol import OK, TAIL_BYTES, FrameKind, encode_message, encode_output
from space.model import limits
from space.model.errors import NOT_SAVED, Conflict, NotFound
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.model.memory import PressureEffect
from space.rpc.agent.client import AgentClient
from space.rpc.agent.history import HistoryQuery
from tests.harness.postgres import external_database
from tests.harness.rows import new_caller, new_keyring, new_sandbox
from tests.harness.waiting import WAIT_TIMEOUT_S


def entries(count, **changes):
    """Running commands, newest first."""
    fields = {"type": "command", "pid": 7, "command": ["true"], "cwd": "/", "user": "root", "exit": None}
    fields |= {"started_at": 1.0, "output_bytes": TAIL_BYTES}
    fields |= dict.fromkeys(("has_terminal", "is_inherited", "is_output_complete"), False)
    ids = sorted((IdKind.SESSION.new() for _ in range(count)), reverse=True)
    return [fields | changes | {"process_id": each} for each in ids]


class Box:
    """A sandbox's row, and a scripted agent."""

    def __init__(self, database, sandbox, tasks):
        self.database, self.sandbox, self._tasks = database, sandbox, tasks
        self.entries, self.requests = [], []
        self.ending = lambda request: encode_message(OK)
        self.guests = MagicMock(agent=lambda _: AgentClient(self._connect))
        self.commands = CommandService(database, self.guests)

    async def save(self, kind=OperationKind.SUSPEND, cause=None, **changes):
        sandbox = replace(self.sandbox, **changes)
        lease = SimpleNamespace(
            kind=kind, cause=cause, sandbox=sandbox, from_state=State.RUNNING, is_retry=False
        )
        await save_history(self.database, self.guests, lease)

    def when(self, state, **changes):
        return replace(self.sandbox, state=state, **changes)

    async def saved(self):
        return await self.commands.list_page(self.when(State.PAUSED), HistoryQuery(2000))

    async def tail(self, entry):
        record = await self.commands.get(self.when(State.PAUSED), entry["process_id"], 0, 0)
        return b"".join(piece.data for piece in record.output)

    async def _connect(self):
        ours, theirs = socket.socketpair()
        self._tasks.create_task(self._serve(theirs))
        return ours

    async def _serve(self, connected):
        reader, writer = await asyncio.open_connection(sock=connected)
        with suppress(OSError, EOFError):
            self.requests.append(request := json.loads((await protocol.read_frame(reader, 10**6))[1]))
            for entry in self.entries:
                if request["with_tails"]:
                    writer.write(encode_output(FrameKind.STDOUT, 0, bytes(TAIL_BYTES)))
                writer.write(encode_message(entry))
                await writer.drain()
            writer.write(self.ending(request))
            await reader.read()
        writer.transport.abort()


@pytest.fixture(scope="module")
def url():
    with external_database() as made:
        yield made


@pytest.fixture
def run(url, tmp_path, monkeypatch):
    """Unless a test lowers them, no limit on time can expire."""
    monkeypatch.setattr(limits, "MAX_HISTORY_SAVE_S", 3600)
    monkeypatch.setattr(limits, "MAX_QUICK_HISTORY_SAVE_S", 3600)

    async def opened(work):
        async with asyncio.timeout(WAIT_TIMEOUT_S), Database.open(url, new_keyring(tmp_path)) as database:
            await migrate(database)
            async with database.connection() as connection:
                sandbox = await new_sandbox(connection, await new_caller(connection))
            async with asyncio.TaskGroup() as tasks:
                await work(Box(database, sandbox, tasks))

    return lambda work: asyncio.run(opened(work))


@pytest.mark.parametrize(
    "operation",
    [
        {"kind": OperationKind.PAUSE},
        {"cause": OperationCause.EVICTION},
        {"memory_pressure": PressureEffect.SLOWED},
    ],
)
def test_an_urgent_operation_leaves_a_stuck_agent_at_the_short_limit(run, monkeypatch, operation):
    monkeypatch.setattr(limits, "MAX_QUICK_HISTORY_SAVE_S", 0.01)
    monkeypatch.setattr("space.rpc.agent.timeouts.GuestTimeouts.after", lambda *_: asyncio.timeout(None))

    async def work(box):
        box.entries, box.ending = entries(1), lambda _: b""
        await box.save(**operation)
        assert await box.saved() == []  # Or a later save would not ask for the commands that it missed.

    run(work)


def test_a_suspension_for_memory_asks_nothing_and_a_later_read_asks_the_guest(run):
    async def work(box):
        box.entries = entries(1)
        await box.save(cause=OperationCause.MEMORY_PRESSURE)
        assert box.requests == []
        away = box.when(State.SUSPENDED, memory_pressure=PressureEffect.SUSPENDED_IDLE)
        [record] = await box.commands.list_page(away, HistoryQuery(9))
        assert (record.state, record.saved_at) == ("running", None)

    run(work)


def test_what_came_before_a_failure_is_kept(run):
    async def work(box):
        box.entries = entries(2)
        box.ending = lambda request: encode_message({} if request["with_tails"] else OK)
        await box.save()
        assert [len(await box.tail(each)) for each in box.entries] == [TAIL_BYTES] * 2

    run(work)


def test_every_command_is_saved_and_the_newest_with_their_output(run):
    async def work(box):
        box.entries = entries(200)
        await box.save()
        assert len(await box.saved()) == 200
        assert [len(await box.tail(box.entries[at])) for at in (0, 120, 130)] == [TAIL_BYTES, TAIL_BYTES, 0]

    run(work)


def test_a_guest_cannot_fill_the_database(run):
    async def work(box):
        for _ in range(3):
            box.entries = entries(1000, cwd="\U0001f600" * 8000)
            await box.save()
        query = "SELECT sum(length(entry::text) + length(output::text)) FROM saved_commands"
        async with box.database.connection() as connection:
            size = await connection.fetchval(f"{query} WHERE sandbox_id = $1", box.sandbox.id)
        assert limits.MAX_SAVED_HISTORY_BYTES * 0.9 < size < limits.MAX_SAVED_HISTORY_BYTES * 1.01
        saved = await box.saved()
        assert saved[0].entry.process_id == box.entries[0]["process_id"]
        assert {each.state for each in saved} == {"running"}  # A list that was cut proves none lost.

    run(work)


def test_a_command_is_lost_once_the_guest_lacks_it_or_starts_from_its_disk(run):
    async def work(box):
        box.entries = entries(2)
        await box.save()
        box.entries.pop()
        await box.save()
        assert [each.state for each in await box.saved()] == ["running", "lost"]
        await box.save(OperationKind.START)
        assert [each.state for each in await box.saved()] == ["lost", "lost"]

    run(work)


def test_neither_a_lost_lease_nor_a_failed_write_saves_or_raises(run, monkeypatch):
    async def work(box):
        box.entries = entries(1)
        await box.save(generation=box.sandbox.generation - 1)
        monkeypatch.setattr(saved_commands, "save", failing := AsyncMock(side_effect=RuntimeError))
        await box.save()
        assert (await box.saved(), failing.await_count) == ([], 1)

    run(work)


def test_a_read_waits_for_a_save_under_way_and_tells_of_a_missed_one(run):
    async def work(box):
        box.entries = entries(1)
        process_id = box.entries[0]["process_id"]
        with pytest.raises(NotFound):
            await box.commands.get(box.when(State.STOPPED), process_id, None, 0)
        with pytest.raises(Conflict, match="wake it first") as refused:
            await box.commands.get(box.when(State.PAUSED), process_id, None, 0)
        assert refused.value.details["reason"] == NOT_SAVED

        async def reload(sandbox):
            await box.save()
            return sandbox

        box.guests.reload = reload
        assert (await box.commands.get(box.when(State.SUSPENDING), process_id, None, 0)).state == "running"

    run(work)


def test_a_copy_that_is_behind_does_not_send_a_follower_back(run):
    async def work(box):
        box.entries, offset = entries(1), TAIL_BYTES + 5
        await box.save()
        record = await box.commands.get(box.when(State.PAUSED), box.entries[0]["process_id"], offset, 0)
        page = OutputPage.of(record, offset)
        assert (page.chunks, page.next_offset, page.truncated) == ([], offset, False)

    run(work)
