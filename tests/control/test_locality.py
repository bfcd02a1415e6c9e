"""Which node a create prefers, and what is fetched for one that waits."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from space.control.records.nodes import NodeRecord
from space.control.scheduler import locality
from space.control.scheduler.locality import MAX_EXTRA_LOAD, MAX_STARTS, TemplateLocality, choose
from space.model.errors import InvalidRequest
from space.model.template import Manifest
from space.rpc.worker import calls
from tests.harness.waiting import WAIT_TIMEOUT_S


def record(name, used_mib=0):
    return NodeRecord(name, capacity_mib=100, committed_mib=used_mib)


@pytest.mark.parametrize(
    ("shares", "used", "starts", "chosen"),
    [
        ({"a": 0, "b": 0.5, "c": 1}, {}, {}, "c"),
        ({"a": 0, "b": 0.5, "c": 1}, {"c": 30}, {}, "b"),
        ({"a": 0, "b": 0.5, "c": 1}, {"b": 30}, {"c": MAX_STARTS}, None),
        ({"a": 0, "b": 0, "c": 1}, {"a": 70, "b": 70, "c": 90}, {}, "c"),
        ({"a": 1, "b": 1, "c": 1}, {}, {}, None),
        ({"b": 0, "a": 0, "c": 0}, {}, {}, "b"),
        ({"gone": 1, "a": 0}, {}, {}, None),
        ({}, {}, {}, None),
    ],
)
def test_the_node_with_most_of_a_template_is_preferred_unless_it_is_busy(shares, used, starts, chosen):
    assert choose(shares, [record(name, used.get(name, 0)) for name in "abc"], starts) == chosen


def test_no_batch_piles_up_on_one_node():
    chance = random.Random(0)
    for _ in range(200):
        nodes = {name: record(name, chance.randrange(100)) for name in "abcde"}
        shares, starts = {name: chance.choice((0, 0, 0.5, 1)) for name in nodes}, Counter()
        for _ in range(50):
            if name := choose(shares, list(nodes.values()), starts):
                starts[name] += 1
        least_mib = min(node.committed_mib for node in nodes.values())
        assert max(starts.values(), default=0) <= MAX_STARTS
        assert all(nodes[name].committed_mib <= least_mib + 100 * MAX_EXTRA_LOAD for name in starts)


def cluster_of(prefetched, **shares):
    """A share of None stands for a worker of an earlier release."""

    def node(name):
        async def call(call):
            if shares[name] is None:
                raise InvalidRequest("there is no such call")
            if isinstance(call, calls.PrefetchTemplate):
                prefetched.put_nowait((name, call.digest))
            return shares[name]

        description, worker = SimpleNamespace(templates={"base": None}), SimpleNamespace(call=call)
        return SimpleNamespace(name=name, record=record(name), description=description, worker=worker)

    nodes = list(map(node, shares))
    database = AsyncMock(**{"run.return_value": Manifest(1, "x86_64", "sha256:" + "0" * 64, 1)})
    return TemplateLocality(database, SimpleNamespace(reachable_nodes=lambda: nodes))


def test_waiting_creates_prefetch_on_one_node_each_and_only_so_far_ahead(monkeypatch):
    monkeypatch.setattr(locality, "_PREFETCH_AFTER_S", 0)
    monkeypatch.setattr(locality, "_ANSWER_WITHIN_S", None)
    monkeypatch.setattr(locality, "_MAX_PREFETCHED_CREATES", 2)

    async def check():
        nodes = cluster_of(prefetched := asyncio.Queue(), a=0, b=0.5, old=None)

        def waiting(template):
            return nodes.prefetching(SimpleNamespace(id="sandbox", template_digest=template), None)

        async with nodes.preferring("first") as preferred, nodes.preferring("base") as for_base:
            assert (preferred, for_base) == (["b"], [])
        with ExitStack() as batch, ExitStack() as later:
            for template in ("base", "first", "first"):
                batch.enter_context(waiting(template))
            later.enter_context(waiting("second"))
            assert {await prefetched.get(), await prefetched.get()} == {("b", "first"), ("a", "first")}
            for _ in range(100):
                await asyncio.sleep(0)
            assert prefetched.empty()
            batch.close()
            assert await prefetched.get() == ("b", "second")

    asyncio.run(asyncio.wait_for(check(), WAIT_TIMEOUT_S))
