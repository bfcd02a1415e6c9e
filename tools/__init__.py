"""Programs for those who develop Space. The scripts in bin/ run them; none is part of the package."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
