"""How the api collects a gateway's events, with the gateway's real queue and no server."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

from space.control.db import egress_events
from space.control.egress.gateway import Gateway
from space.gateway.audit import AuditQueue
from space.model.egress.decision import DecisionReason
from space.rpc.gateway import GatewayEvent, ReadEvents
from space.settings import Settings


def test_a_reader_gets_the_latest_events_while_an_earlier_batch_is_being_stored(monkeypatch):
    monkeypatch.setattr(egress_events, "insert_batch", insert_batch := AsyncMock(return_value=False))
    queue = AuditQueue()

    async def deny(name):
        event = GatewayEvent("dns", False, DecisionReason.DEFAULT, "", None, name, None, None)
        await queue.record("sandbox", event)

    async def answer(call):
        return queue.batch() if isinstance(call, ReadEvents) else queue.acknowledge(call.number)

    async def collect():
        await deny("earlier.test")
        queue.batch()  # The background reader has it, and waits for its commit.
        await deny("latest.test")
        client = SimpleNamespace(call=answer, is_closed=False)
        node = SimpleNamespace(open_gateway=AsyncMock(return_value=client))
        database = SimpleNamespace(transaction=nullcontext)
        await Gateway(node, Settings(gateway_processes=1), database, None).collect()

    asyncio.run(collect())
    stored = [tally.event.name for call in insert_batch.await_args_list for tally in call.args[1].tallies]
    assert stored == ["earlier.test", "latest.test"]
