"""The agent's limits, made small. The tests' own process is never forked, and starts no command."""

import asyncio
import os
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest

from space.guest.fs import helpers, polled_watchers, watch
from space.guest.process import processes
from space.guest.process.output import Outputs
from space.guest.protocol import OK, CallError, FrameKind, SpawnRequest, encode_message


def refused(code, words):
    return pytest.raises(CallError, match=words, check=lambda error: error.reply["code"] == code)


@pytest.fixture
def commands(monkeypatch):
    """Each runs until it is told to end."""
    may_end, tasks = defaultdict(asyncio.Event), []

    async def run(process, command, spawner):
        await may_end[process.id].wait()
        return []

    async def end(process_id):
        may_end[process_id].set()
        await asyncio.sleep(0)

    monkeypatch.setattr(processes.GuestProcess, "run", run)
    owner = SimpleNamespace(create_task=lambda work: tasks.append(asyncio.ensure_future(work)))
    known = processes.Processes(owner, mock.Mock(), Outputs(65_536), None, None)
    command = SpawnRequest(["true"], {}, None, "root", None)
    return SimpleNamespace(
        start=lambda process_id: known.start(process_id, command), find=known.find, end=end
    )


def test_commands_are_refused_until_one_exits(commands, monkeypatch):
    monkeypatch.setattr(processes, "MAX_RUNNING", 2)

    async def check():
        first, _ = commands.start("a"), commands.start("b")
        with refused("rate_limited", "already runs 2 commands"):
            commands.start("c")
        assert commands.start("a") is first
        await commands.end("a")
        commands.start("c")

    asyncio.run(check())


def test_only_the_latest_commands_to_exit_stay_known(commands, monkeypatch):
    monkeypatch.setattr(processes, "MAX_EXITED", 2)

    async def check():
        for process_id in "abcd":
            commands.start(process_id)
        await commands.end("d")
        await commands.end("c")
        commands.find("d")
        await commands.end("b")
        with refused("not_found", "ended long ago"):
            commands.find("d")
        for process_id in "abc":
            commands.find(process_id)

    asyncio.run(check())


def test_a_command_that_exited_long_ago_is_trimmed_at_the_next_exit_if_it_was_read(commands, monkeypatch):
    monkeypatch.setattr(processes, "TRIMMED_BYTES", 2)

    async def check():
        for process_id in "uabc":
            log = commands.start(process_id).log
            log.was_read = process_id != "u"
            for digit in b"123":
                log.append(FrameKind.STDOUT, bytes([digit]))
        await commands.end("u")
        commands.find("u").ended_at -= 100 * processes.OUTPUT_KEPT_S
        await commands.end("a")
        await commands.end("b")
        commands.find("a").ended_at -= processes.OUTPUT_KEPT_S + 1
        commands.find("b").ended_at -= processes.OUTPUT_KEPT_S / 2
        await commands.end("c")
        kept = [b"".join(each.data for each in commands.find(name).log.pieces_from(0)) for name in "uab"]
        assert kept == [b"123", b"23", b"123"]

    asyncio.run(check())


def test_file_calls_are_refused_until_one_ends(monkeypatch):
    monkeypatch.setattr(helpers, "MAX_FILE_CALLS", 2)
    monkeypatch.setattr(os, "fork", fork := mock.Mock(side_effect=[1, 2, 3]))
    endings, request = [], {"call": "watch"}
    calls = helpers.FileHelpers(mock.Mock(), SimpleNamespace(expect_exit=lambda _, end: endings.append(end)))

    async def check():
        for _ in range(2):
            calls.run(request, -1)
        with refused("rate_limited", "already has 2 transfers and watches"):
            calls.run(request, -1)
        assert fork.call_count == 2
        endings.pop()()
        calls.run(request, -1)
        for end in endings:
            end()

    asyncio.run(check())


def test_polled_watchers_are_refused_until_one_is_closed(monkeypatch):
    monkeypatch.setattr(polled_watchers, "MAX_WATCHERS", 2)
    watchers = polled_watchers.PolledWatchers(
        SimpleNamespace(run=lambda _, fd: os.write(fd, encode_message(OK)))
    )

    async def check():
        opening = [watchers.create(name) for name in "abc"]
        *opened, third = await asyncio.gather(*opening, return_exceptions=True)
        assert (opened, "already has 2 watchers" in str(third)) == ([OK, OK], True)
        with refused("rate_limited", "already has 2 watchers"):
            await watchers.create("c")
        await watchers.remove("a")
        assert await watchers.create("c") == OK
        for name in "bc":
            await watchers.remove(name)

    asyncio.run(check())


def test_a_watch_covers_only_so_many_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "MAX_DIRECTORIES", 3)

    def cover():
        watcher = watch._Watcher(tmp_path, None, is_recursive=True)
        try:
            watcher.add(tmp_path)
        finally:
            os.close(watcher.fd)

    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "file").touch()
    cover()
    (tmp_path / "c").mkdir()
    with refused("failed_precondition", "cannot watch more than 3 directories"):
        cover()
