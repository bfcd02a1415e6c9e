"""Rewrites the parts of the manual that come from the code."""

import argparse
import sys

from tools import ROOT, conda
from tools.manual import book, pages
from tools.manual.source import Undocumented


def main() -> None:
    parser = argparse.ArgumentParser(prog="bin/docs", description=__doc__)
    parser.add_argument("--book", action="store_true", help="then build build/book, and check its links")
    builds_book = parser.parse_args().book
    try:
        for page, text in pages.stale().items():
            page.write_text(text)
            print(f"Wrote {page.relative_to(ROOT)}")
        if builds_book:
            target = ROOT / "build/book"
            if problems := [*book.build(ROOT, target), *book.broken_links(target)]:
                sys.exit("\n".join(problems))
            print(f"Built {target}/index.html")
    except (Undocumented, conda.Unavailable) as error:
        sys.exit(f"bin/docs: {error}")


main()
