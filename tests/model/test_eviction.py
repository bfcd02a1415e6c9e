import random

from space.model.eviction import Entry, cached_bytes, order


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


def test_the_rule_keeps_what_is_needed_and_begins_with_the_least_recently_used():
    for seed in range(2000):
        rng = random.Random(seed)
        entries = random_entries(rng)
        pinned = {key for key in [*entries, "absent"] if rng.random() < 0.15}
        chosen = order(entries, pinned)

        only_copies = reachable(entries, [key for key, entry in entries.items() if entry.is_only_copy])
        unused = entries.keys() - only_copies - reachable(entries, pinned)
        assert sorted(chosen) == sorted(unused), seed
        # Wherever it is interrupted, nothing that is left lacks what it needs.
        for count in range(len(chosen) + 1):
            assert reachable(entries, entries.keys() - chosen[:count]).isdisjoint(chosen[:count]), seed

        total = sum(entries[key].size_bytes for key in entries.keys() - only_copies)
        assert cached_bytes(entries) == total, seed

        last_use = {
            key: max(entry.used_at for user, entry in entries.items() if key in reachable(entries, [user]))
            for key in unused
        }
        assert [last_use[key] for key in chosen] == sorted(last_use.values()), seed


def test_an_old_layer_stays_for_a_template_that_was_just_used():
    entries = {
        "layer": Entry(200, used_at=1),
        "base": Entry(50, used_at=2),
        "template": Entry(10, used_at=3, needs=frozenset({"layer"})),
    }
    assert order(entries, ()) == ["base", "template", "layer"]
    assert order(entries, {"template"}) == ["base"]
