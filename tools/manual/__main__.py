"""Rewrites the parts of the manual that come from the code."""

import argparse
import sys

from tools import ROOT
from tools.manual import pages
from tools.manual.source import Undocumented


def main() -> None:
    parser = argparse.ArgumentParser(prog="bin/docs", description=__doc__)
    parser.parse_args()
    try:
        for page, text in pages.stale().items():
            page.write_text(text)
            print(f"Wrote {page.relative_to(ROOT)}")
    except Undocumented as error:
        sys.exit(f"bin/docs: {error}")


main()
