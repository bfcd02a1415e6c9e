"""Builds the manual with mdBook, and checks its links."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

from space.host.terminal import Terminal
from space.images.cache import ArtifactCache
from tools import conda


def build(root: Path, target: Path) -> list[str]:
    """mdBook's warnings and errors. `root` has the book.toml."""
    argv: list[str | Path] = [_program(), "build", "--dest-dir", target, root]
    done = subprocess.run(argv, capture_output=True, text=True, check=False, env={"MDBOOK_LOG": "warn"})
    return done.stderr.splitlines() or ([f"mdbook exited with {done.returncode}"] if done.returncode else [])


def broken_links(book: Path) -> Iterator[str]:
    """Links to other sites are not followed."""
    pages = {path: _Page(path) for path in sorted(book.resolve().rglob("*.html"))}
    for path, page in pages.items():
        if path.name in ("print.html", "index.html", "404.html"):  # Made from the others.
            continue
        for link in page.links:
            parts = urlsplit(link)
            if parts.scheme or parts.netloc:
                continue
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            if not (target.is_file() and target.is_relative_to(book.resolve())):
                yield f"{path.name}: {link} is not in the book"
            elif parts.fragment and target in pages and unquote(parts.fragment) not in pages[target].ids:
                yield f"{path.name}: {link} names no heading"


class _Page(HTMLParser):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.ids: set[str] = set()
        self.links: list[str] = []
        self.feed(path.read_text())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if name == "id" and value:
                self.ids.add(value)
            elif (tag, name) in (("a", "href"), ("img", "src")) and value:
                self.links.append(value)


def _program() -> str | Path:
    if found := shutil.which("mdbook"):
        return found
    pins = conda.pins_of("mdbook")
    # In the Python environment, since the manual's writer need not be root.
    cache = ArtifactCache(Path(sys.prefix, "programs"), Terminal().step)
    return cache.get("mdbook", pins, "Installing mdBook", lambda to: conda.install(pins, to)) / "bin/mdbook"
