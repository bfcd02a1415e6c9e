"""The agent's side of its file helpers. The tests' own process is never forked."""

import asyncio
import json
import math
import os
import socket
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest

from space.guest.fs import helper, helpers
from space.guest.process import activity

READ = {"call": "read", "root": None}


@pytest.fixture
def forked(monkeypatch):
    """`controls` has each new helper's end of its control socket."""
    controls, endings, socketpair = [], [], socket.socketpair

    def remembering(**options):
        ours, theirs = socketpair(**options)
        if options:
            controls.append(theirs.dup())
        return ours, theirs

    monkeypatch.setattr(socket, "socketpair", remembering)
    monkeypatch.setattr(os, "fork", mock.Mock(side_effect=count(1)))
    spawner = SimpleNamespace(expect_exit=lambda _, end: endings.append(end))
    pool = helpers.FileHelpers(kernel := mock.Mock(writes_in_order=False), spawner)

    async def finish(running, number):
        controls[number].send(helper.KEPT)
        assert await running.call

    def has_ended(number):
        try:
            return controls[number].recv(1) == b""
        except BlockingIOError:
            return False

    async def wait_ended(number):
        async with asyncio.timeout(60):
            assert await asyncio.get_running_loop().sock_recv(controls[number], 1) == b""

    def run(check):
        async def checking():
            try:
                await check()
            finally:
                for end in endings:
                    end()

        asyncio.run(checking())

    yield SimpleNamespace(
        pool=pool,
        controls=controls,
        finish=finish,
        has_ended=has_ended,
        wait_ended=wait_ended,
        kernel=kernel,
        run=run,
    )
    for control in controls:
        control.close()


@pytest.mark.parametrize(
    ("changes", "is_reused"),
    [
        ({}, True),
        ({"root": "/volume"}, False),
        ({"call": "watch"}, False),
        ({"path": "x" * helper.MAX_REQUEST_BYTES}, False),
    ],
)
def test_an_idle_helper_gets_a_call_that_leaves_it_unchanged(forked, changes, is_reused):
    async def check():
        await forked.finish(first := forked.pool.run(READ, 2), 0)
        assert (forked.pool.run(READ | changes, 2) is first) == is_reused
        if is_reused:
            assert json.loads(forked.controls[0].recv(1024)).items() >= READ.items()

    forked.run(check)


def test_a_helper_that_has_died_unnoticed_costs_no_call(forked):
    async def check():
        await forked.finish(first := forked.pool.run(READ, 2), 0)
        forked.controls[0].close()
        assert forked.pool.run(READ, 2) is not first

    forked.run(check)


def test_spare_helpers_end_and_a_busy_one_retires_after_its_call(forked, monkeypatch):
    monkeypatch.setattr(helpers, "MAX_IDLE_HELPERS", 1)

    async def check():
        running = [forked.pool.run(READ, 2) for _ in range(3)]
        for number in range(2):
            await forked.finish(running[number], number)
        assert list(map(forked.has_ended, range(3))) == [False, True, False]
        forked.pool.retire()
        assert list(map(forked.has_ended, range(3))) == [True, True, False]
        await forked.finish(running[2], 2)
        assert forked.has_ended(2)

    forked.run(check)


@pytest.mark.parametrize("limit", ["_MAX_IDLE_STEPS", "_MAX_AGE_STEPS"])
def test_a_helper_ends_in_time_by_either_limit(forked, monkeypatch, limit):
    monkeypatch.setattr(helpers, "_STEP_S", 0)
    monkeypatch.setattr(helpers, limit, math.inf)

    async def check():
        await forked.finish(forked.pool.run(READ, 2), 0)
        await forked.wait_ended(0)

    forked.run(check)


def test_one_idle_helper_outlasts_a_burst_but_not_a_shortage_of_memory(forked, monkeypatch):
    monkeypatch.setattr(helpers, "_SPARE_IDLE_S", 0)

    async def check():
        running = [forked.pool.run(READ, 2) for _ in range(3)]
        for number in range(2):
            await forked.finish(running[number], number)
        await forked.wait_ended(1)
        assert not forked.has_ended(0)
        forked.kernel.on_low_memory.call_args.args[0]()
        assert list(map(forked.has_ended, range(3))) == [True, True, False]

    forked.run(check)


def test_what_a_helper_does_is_not_background_work():
    parent = os.getppid()
    assert [str(parent) in activity._read_counters(True, own) for own in ((), {parent})] == [True, False]
