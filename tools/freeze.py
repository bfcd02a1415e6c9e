"""Freezes the stable API as it is now, unless that breaks a client of the frozen one."""

import argparse
import json
import sys
from pathlib import Path

from tools import ROOT, compatibility, openapi

FROZEN = ROOT / "docs/openapi-m1.json"


def main(arguments: list[str], frozen: Path = FROZEN) -> None:
    parser = argparse.ArgumentParser(prog="bin/freeze-api", description=__doc__)
    parser.add_argument("--accept-breaks", action="store_true", help="freeze it even so")
    accepts_breaks = parser.parse_args(arguments).accept_breaks
    document = openapi.current(stable_only=True)
    if not accepts_breaks and (found := compatibility.breaks(json.loads(frozen.read_bytes()), document)):
        sys.exit(
            "\n".join(["These changes break the frozen API. Undo them, or give --accept-breaks:", *found])
        )
    frozen.write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
