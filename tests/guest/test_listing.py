import random
import shutil

import pytest

from space.guest.accounts import expand_home
from space.guest.fs import listing
from space.guest.protocol import from_wire
from tests.harness.file_calls import FakeHost, make_tree


def page(top, depth, limit, after=None):
    listing.list_directory(host := FakeHost(), str(top), depth, False, limit, after)
    names = [from_wire(each["path"]).removeprefix(f"{top}/") for each in host.messages if "path" in each]
    return names, next((from_wire(each["after"]) for each in host.messages if each["type"] == "more"), None)


@pytest.mark.parametrize("depth", [1, 2, 9])
@pytest.mark.parametrize("limit", [1, 2, 7, 999])
def test_pages_add_up_to_the_whole_listing(tmp_path, monkeypatch, depth, limit):
    monkeypatch.setattr(listing, "MAX_LISTED_FILES", 2)
    chance, names = random.Random(1), ["a", "a.b", "a-", "b", "é", "\udcff"]
    make_tree(
        tmp_path, {"/".join([*chance.choices(names, k=chance.randrange(4)), "f"]): "" for _ in range(30)}
    )
    whole = sorted(path.relative_to(tmp_path).parts for path in tmp_path.rglob("*"))
    got, after = page(tmp_path, depth, limit)
    while after:
        more, after = page(tmp_path, depth, limit, after)
        assert 0 < len(more) <= limit
        got += more
    assert got == ["/".join(parts) for parts in whole if len(parts) <= depth]


def test_a_listing_goes_on_after_an_entry_that_is_gone(tmp_path):
    make_tree(tmp_path, {"a/1": "", "a/2": "", "b": ""})
    assert page(tmp_path, 2, 2) == (["a", "a/1"], "a/1")
    shutil.rmtree(tmp_path / "a")
    assert page(tmp_path, 2, 2, "a/1") == (["b"], None)


@pytest.mark.parametrize(
    ("path", "home", "expected"),
    [
        ("~", "/home/me", "/home/me"),
        ("~/x/", "/home/me", "/home/me/x/"),
        ("~", "/", "/"),
        ("~/x", "/", "/x"),
        ("~ann/x", "/", "/srv/ann/x"),
        *((literal, "/", literal) for literal in ("./~/x", "a/~", "~$draft.docx", "~stranger/x")),
    ],
)
def test_a_path_may_start_at_a_home(tmp_path, path, home, expected):
    (tmp_path / "passwd").write_text("ann:x:5:5::/srv/ann:/bin/sh\n")
    assert expand_home(path, home, tmp_path) == expected
