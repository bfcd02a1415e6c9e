"""A guest's clock is set to the time of the request, so a slow call leaves it behind."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from space.rpc.agent import client


@pytest.mark.parametrize(
    ("delays_s", "expected"),
    [
        ([0.1], ["resume"]),
        ([5, 0.1], ["resume", "clock"]),
        ([5, 5, 0.1], ["resume", "clock", "clock"]),
        ([5, 5, 5, 5], ["resume", "clock", "clock", "clock"]),
    ],
)
def test_the_time_is_sent_again_until_a_call_is_quick(monkeypatch, delays_s, expected):
    sent, replied = [], []

    async def expect(kind):
        replied.append(kind)

    def send_request(request):
        sent.append(request["call"])
        return nullcontext(SimpleNamespace(expect=expect, wait_accepted=mock.AsyncMock()))

    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: sum(delays_s[: len(replied)])))
    monkeypatch.setattr(agent := client.AgentClient(None), "_send_request", send_request)
    asyncio.run(agent.resume(None))
    assert sent == expected
