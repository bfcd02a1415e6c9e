"""Pins the Python packages of the stock templates. `bin/lock` runs this, and its arguments go to uv."""

import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path

from tools import ROOT

STOCK = ROOT / "src/space/builds/stock"
_PYTHON = "3.13"  # Debian trixie's.


def lock(wanted: Path, options: list[str]) -> None:
    """Pins only the wheels that a guest can use, since a step's script must fit in one argument."""
    target = wanted.with_suffix(".txt")
    sums: defaultdict[str, set[str]] = defaultdict(set)
    with tempfile.TemporaryDirectory() as scratch:
        # uv keeps the versions that its output already has.
        (versions := Path(scratch, "versions.txt")).write_text(target.read_text() if target.exists() else "")
        _compile(wanted, versions, "x86_64", options)
        for machine in ("x86_64", "aarch64"):
            _compile(versions, wheels := Path(scratch, f"pylock.{machine}.toml"), machine, [])
            for package in tomllib.loads(wheels.read_text())["packages"]:
                sums["{name}=={version}".format_map(package)] |= {
                    wheel["hashes"]["sha256"] for wheel in package["wheels"]
                }
    lines = (" \\\n    --hash=sha256:".join([name, *sorted(found)]) for name, found in sums.items())
    target.write_text("\n".join(lines) + "\n")


def _compile(source: Path, output: Path, machine: str, options: list[str]) -> None:
    argv = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    argv += ["--python-version", _PYTHON, "--python-platform", f"{machine}-manylinux_2_39"]
    argv += ["--only-binary", ":all:", "--output-file", str(output), str(source), *options]
    subprocess.run(argv, check=True)


if __name__ == "__main__":
    for path in sorted(STOCK.glob("*.in")):
        lock(path, sys.argv[1:])
