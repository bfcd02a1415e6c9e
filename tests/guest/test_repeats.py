"""A command whose request is repeated under another id. No command is started."""

import asyncio
import time
from unittest import mock

import pytest

from space.guest.process import processes
from space.guest.process.output import Outputs
from space.guest.protocol import CallError, SpawnRequest


def test_a_request_starts_one_command_until_its_key_may_be_new(monkeypatch):
    monkeypatch.setattr(processes, "MAX_EXITED", 2)
    monkeypatch.setattr(processes.GuestProcess, "run", mock.AsyncMock(return_value=[]))

    async def check():
        async with asyncio.TaskGroup() as tasks:
            known = processes.Processes(tasks, mock.Mock(), Outputs(1024), None, None)

            def start(process_id, once):
                return known.start(process_id, SpawnRequest(["true"], {}, None, "root", None, once=once))

            first = start("a", "x")
            assert start("b", "x") is known.find("b") is first
            assert start("c", "") is not start("d", "")
            await asyncio.sleep(0)  # All three exit, and the first is forgotten.
            with pytest.raises(CallError, match="no such process"):
                known.find("b")
            with pytest.raises(CallError, match="ended long ago"):
                start("a", "x")
            second, tomorrow = start("e", "y"), time.time() + 24 * 3600
            with mock.patch.object(time, "time", return_value=tomorrow):
                assert start("f", "x") is not first
                assert start("g", "y") is not second

    asyncio.run(check())


def test_only_the_latest_forgotten_requests_are_refused(monkeypatch):
    monkeypatch.setattr(processes, "MAX_EXITED", 1)
    monkeypatch.setattr(processes, "_MAX_FORGOTTEN", 1)
    monkeypatch.setattr(processes.GuestProcess, "run", mock.AsyncMock(return_value=[]))

    async def check():
        async with asyncio.TaskGroup() as tasks:
            known = processes.Processes(tasks, mock.Mock(), Outputs(1024), None, None)

            def start(name):
                return known.start(name, SpawnRequest(["true"], {}, None, "root", None, once=name))

            first, _, _ = map(start, "abc")
            await asyncio.sleep(0)
            with pytest.raises(CallError, match="ended long ago"):
                start("b")
            assert start("a") is not first

    asyncio.run(check())
