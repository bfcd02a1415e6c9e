from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from space.model.memory import (
    Candidate,
    Watermarks,
    choose_to_suspend,
    find_growing,
    highest_backstop_mib,
    host_reserve_mib,
    next_backstop_mib,
)

HOSTS_MIB = st.integers(1024, 2**21)
SIZES = st.integers(0, 2**22)
TIMES = st.integers(0, 1000).map(lambda s: datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=s))
CANDIDATES = st.lists(
    st.builds(
        Candidate, st.uuids().map(str), st.integers(1, 4096), TIMES, TIMES, st.booleans(), st.booleans()
    ),
    max_size=12,
)


def marks_of(host_mib):
    return Watermarks.of(host_mib - host_reserve_mib(host_mib))


@given(HOSTS_MIB, st.lists(st.tuples(SIZES, st.integers(-(2**16), 2**17)), max_size=30))
def test_machines_that_are_not_frozen_cannot_reach_the_floor_together(host_mib, machines):
    marks = marks_of(host_mib)
    baselines = {index: kib for index, (kib, _) in enumerate(machines)}
    held = {index: kib + growth for index, (kib, growth) in enumerate(machines)}
    growing = find_growing(baselines, held, marks)
    assert all(held[index] > baselines[index] for index in growing)
    unnoticed_kib = sum(max(held[index] - baselines[index], 0) for index in held.keys() - growing)
    assert unnoticed_kib < (marks.freeze_mib - marks.floor_mib) * 1024


@given(HOSTS_MIB, SIZES, SIZES)
def test_the_backstop_lies_at_the_capacity_and_rises_only_within_the_reserve(host_mib, held_mib, raised_mib):
    capacity_mib, marks = host_mib - host_reserve_mib(host_mib), marks_of(host_mib)
    held_mib %= capacity_mib + marks.floor_mib
    reading = (held_mib, capacity_mib - held_mib, marks)
    assert next_backstop_mib(capacity_mib, *reading) == capacity_mib
    assert held_mib < highest_backstop_mib(*reading) <= capacity_mib + host_reserve_mib(host_mib) // 2
    if held_mib <= capacity_mib - marks.floor_mib:
        assert next_backstop_mib(capacity_mib + raised_mib, *reading) == capacity_mib


@given(HOSTS_MIB, st.integers(1, 2**22), SIZES, st.integers(1, 2**22))
def test_without_room_the_backstop_neither_follows_growth_nor_stalls_saves(
    host_mib, old_mib, held_mib, debt_mib
):
    marks = marks_of(host_mib)
    backstop_mib = next_backstop_mib(old_mib, held_mib, -debt_mib, marks)
    assert backstop_mib <= max(old_mib, held_mib - debt_mib)
    assert backstop_mib >= min(old_mib, held_mib + marks.floor_mib)


@given(CANDIDATES, st.integers(0, 8192), st.booleans())
def test_just_enough_idle_sandboxes_go_first_and_a_busy_one_only_as_the_last_resort(
    found, short_mib, is_urgent
):
    chosen = choose_to_suspend(found, short_mib, is_urgent=is_urgent)
    spared = [each for each in found if each.is_idle and each not in chosen]
    if not short_mib:
        assert chosen == []
    elif any(each.is_idle for each in found):
        assert all(each.is_idle for each in chosen)
        assert sum(each.held_mib for each in chosen[:-1]) < short_mib
        assert not spared or sum(each.held_mib for each in chosen) >= short_mib
        assert all(each.used_at <= other.used_at for each in chosen for other in spared)
    elif is_urgent and found:
        [busy] = chosen
        assert busy.is_growing or all(
            not each.is_growing and each.running_since >= busy.running_since for each in found
        )
    else:
        assert chosen == []
