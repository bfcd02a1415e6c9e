import re
import shutil

import pytest

from tools import ROOT, conda
from tools.manual import book
from tools.manual.pages import DOCS

PAGES = sorted({page.name for page in DOCS.glob("*.md")} - {"SUMMARY.md"})


def problems(root, target):
    try:
        return [*book.build(root, target), *book.broken_links(target)]
    except conda.Unavailable as error:
        pytest.skip(f"needs mdbook on PATH, or else {error}")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    target = tmp_path_factory.mktemp("book")
    return target, problems(ROOT, target)


def test_the_book_builds_and_its_links_lead_somewhere(built):
    target, found = built
    assert found == []
    assert [name for name in PAGES if not (target / name).with_suffix(".html").exists()] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"])
def test_links_from_the_top_of_the_repository(built, name):
    links = re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).is_file()
        if anchor:
            assert f'id="{anchor}"' in (built[0] / (ROOT / path).with_suffix(".html").name).read_text()


def test_the_readme_names_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in (ROOT / "README.md").read_text()] == []


def test_bad_links_and_bad_markup_are_found(tmp_path):
    shutil.copy(ROOT / "book.toml", tmp_path)
    (docs := tmp_path / "docs").mkdir()
    (docs / "SUMMARY.md").write_text("- [One](one.md)\n- [Two](two.md)\n")
    (docs / "one.md").write_text("# One\n\n## A `good` heading\n")
    (docs / "two.md").write_text(
        "[a](one.md#a-good-heading) [b](one.md#bad) [c](three.md) [d](../book.toml) ![e](e.png) <name>\n"
    )
    *warnings, b, c, d, e = problems(tmp_path, tmp_path / "book")
    assert "<name>" in "".join(warnings)
    assert b == "two.html: one.html#bad names no heading"
    assert [c, d, e] == [
        f"two.html: {link} is not in the book" for link in ("three.html", "../book.toml", "e.png")
    ]
