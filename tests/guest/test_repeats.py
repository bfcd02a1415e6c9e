"""A command whose request is repeated under another id. No command is started."""

import asyncio
from unittest import mock

import pytest

from space.guest.process import processes
from space.guest.process.output import Outputs
from space.guest.protocol import CallError, SpawnRequest


def test_a_request_is_known_until_its_command_is_forgotten_or_its_key_may_be_new(monkeypatch):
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
            second = start("e", "x")
            assert second is not first
            second.requested_at -= 24 * 3600
            assert start("f", "x") is not second

    asyncio.run(check())
