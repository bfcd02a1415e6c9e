"""The Python lock files."""

import re
from pathlib import Path

from tools import ROOT

RUNTIME, DEVELOPMENT = ROOT / "requirements/runtime.txt", ROOT / "requirements/dev.txt"
_PLACES = ("requirements", "src/space/builds/stock", "tests/e2b/python", "tests/integrations/*", "benchmarks")


def every() -> list[Path]:
    return [lock for place in _PLACES for lock in sorted(ROOT.glob(f"{place}/*.txt"))]


def versions(lock: Path) -> dict[str, str]:
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", lock.read_text()))
