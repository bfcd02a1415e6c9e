"""The order of the queue, on seeded random arrivals."""

import random
from collections import Counter
from dataclasses import replace
from uuid import UUID

import pytest

from space.model.limits import MAX_QUEUE_HOLD_S
from space.model.queue import Turn, Waiter, in_order, turns

A, B = UUID(int=1), UUID(int=2)


def waiter(position, owner=A, nodes="x", **fields):
    return Waiter(str(position), owner, position, fields.pop("is_wake", False), frozenset(nodes), **fields)


@pytest.mark.parametrize("seed", range(20))
def test_an_organization_gets_one_start_between_two_of_anothers_and_its_own_keep_their_order(seed):
    rng, waiting, served_at, passed = random.Random(seed), [], {}, Counter()
    owners = [UUID(int=number) for number in range(4)]
    for step in range(1, 200):
        owner = rng.choices(owners, [8, 2, 1, 1])[0]
        waiting += [waiter(100 * step + number, owner) for number in range(rng.choice([0, 1, 1, 5]))]
        if not waiting:
            continue
        waiting = [replace(each, served_at=served_at.get(each.organization_id, 0)) for each in waiting]
        started = in_order(waiting)[0]
        assert list(turns(waiting, 1)) == [started.id]
        owner = started.organization_id
        assert started.position == min(each.position for each in waiting if each.organization_id == owner)
        waiting.remove(started)
        served_at[owner] = step
        for other in owners:
            passed[other, owner] = 0
        for other in {each.organization_id for each in waiting} - {owner}:
            passed[owner, other] += 1
            assert passed[owner, other] == 1


def test_wakes_come_first():
    waiting = [waiter(1, blocked_s=1), waiter(2, B), waiter(3, served_at=9, is_wake=True)]
    assert list(turns(waiting, 1)) == ["3"]


def test_several_try_together_but_none_passes_a_blocked_one():
    waiting = [waiter(position) for position in range(6)]
    assert {key: turn.is_first for key, turn in turns(waiting, 3).items()} == {
        "0": True,
        "1": False,
        "2": False,
    }
    waiting[1] = waiter(1, blocked_s=0)
    assert list(turns(waiting, 32)) == ["0", "1"]


def test_a_blocked_waiter_keeps_only_the_nodes_that_could_run_it():
    waiting = [waiter(1, blocked_s=1), waiter(2), waiter(3, nodes="xy"), waiter(4, nodes="z")]
    assert turns(waiting, 1) == {
        "1": Turn(frozenset(), True),
        "3": Turn(frozenset("x"), True),
        "4": Turn(frozenset(), True),
    }


@pytest.mark.parametrize("earlier_s", [0, MAX_QUEUE_HOLD_S - 1])
@pytest.mark.parametrize(
    ("blocked_s", "trying"),
    [(MAX_QUEUE_HOLD_S - 1, ["1"]), (MAX_QUEUE_HOLD_S + 1, ["1", "3"]), (2 * MAX_QUEUE_HOLD_S + 1, ["1"])],
)
def test_what_never_fits_holds_up_other_organizations_half_of_the_time(earlier_s, blocked_s, trying):
    large = waiter(1, blocked_s=blocked_s - earlier_s, earlier_blocked_s=earlier_s)
    assert list(turns([large, waiter(2), waiter(3, B, served_at=9)], 8)) == trying
