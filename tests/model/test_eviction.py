import random

from space.model.eviction import Entry, cached_bytes, evictions


def reachable(entries, keys):
    found = set(keys) & entries.keys()
    while more := {needed for key in found for needed in entries[key].needs} & entries.keys() - found:
        found |= more
    return found


def random_entries(rng):
    keys = rng.sample(range(100), rng.randrange(15))
    entries = {
        key: Entry(
            size_bytes=rng.randrange(1, 50),
            used_at=rng.randrange(10),
            needs=frozenset(other for other in [*keys[:index], "absent"] if rng.random() < 0.15),
            is_only_copy=rng.random() < 0.1,
        )
        for index, key in enumerate(keys)
    }
    return dict(sorted(entries.items()))


def test_the_rule_keeps_what_is_needed_and_removes_no_more_than_it_must():
    for seed in range(2000):
        rng = random.Random(seed)
        entries = random_entries(rng)
        pinned = {key for key in [*entries, "absent"] if rng.random() < 0.15}
        budget, short = rng.choice([0, rng.randrange(400)]), rng.choice([0, rng.randrange(100)])
        chosen = evictions(entries, pinned, budget, short)

        only_copies = reachable(entries, [key for key, entry in entries.items() if entry.is_only_copy])
        unused = entries.keys() - only_copies - reachable(entries, pinned)
        assert len(set(chosen)) == len(chosen), seed
        assert set(chosen) <= unused, seed
        # Wherever it is interrupted, nothing that is left lacks what it needs.
        for count in range(len(chosen) + 1):
            assert reachable(entries, entries.keys() - chosen[:count]).isdisjoint(chosen[:count]), seed

        total = sum(entries[key].size_bytes for key in entries.keys() - only_copies)
        sizes, wanted = [entries[key].size_bytes for key in chosen], max(total - budget, short)
        assert cached_bytes(entries) == total, seed
        assert sum(sizes) >= wanted or set(chosen) == unused, seed
        assert not chosen or sum(sizes[:-1]) < wanted, seed

        last_use = {
            key: max(entry.used_at for user, entry in entries.items() if key in reachable(entries, [user]))
            for key in unused
        }
        assert [last_use[key] for key in chosen] == sorted(last_use.values())[: len(chosen)], seed


def test_an_old_layer_stays_for_a_template_that_was_just_used():
    entries = {
        "layer": Entry(200, used_at=1),
        "base": Entry(50, used_at=2),
        "template": Entry(10, used_at=3, needs=frozenset({"layer"})),
    }
    assert evictions(entries, (), 260) == []
    assert evictions(entries, (), 259) == ["base"]
    assert evictions(entries, (), 0) == ["base", "template", "layer"]
    assert evictions(entries, {"template"}, 0) == ["base"]
