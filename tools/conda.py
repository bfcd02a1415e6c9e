"""Programs from conda-forge, each package pinned by its sha256. `bin/lock` runs this to pin them."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools import ROOT

LOCK = ROOT / "requirements/conda.json"
WANTED = {
    "helm": ["kubernetes-helm=4"],
    "kubernetes": ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"],
    "mdbook": ["mdbook=0.5"],
    "minio": ["minio-server"],
    "node": ["nodejs>=22"],
    "python-3.12": ["python=3.12"],
    "python-3.14": ["python=3.14", "python_abi=*=*_cp314"],
    "windows-python": ["python=3.12"],
}
FOR_WINDOWS = {"windows-python"}
"""These run under Wine, on x86_64 only."""
_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_CREATE = ("micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge")

Pins = dict[str, str]
"""The sha256 of each `NAME=VERSION=BUILD`."""


class Unavailable(Exception):
    pass


def pins_of(name: str) -> Pins:
    pins: Pins | None = json.loads(LOCK.read_bytes())["programs"][name].get(platform.machine())
    if not pins:
        raise Unavailable(f"{name} has no pins for {platform.machine()}; `bin/lock` adds those that it finds")
    return pins


def install(pins: Pins, prefix: Path, *, is_for_windows: bool = False) -> None:
    if not shutil.which("micromamba"):
        raise Unavailable("needs micromamba, to install from conda-forge")
    specs = [f"{package}[sha256={digest}]" for package, digest in pins.items()]
    options = ["--platform", "win-64", "--no-pyc"] if is_for_windows else []
    subprocess.run([*_CREATE, *options, "--prefix", prefix, *specs], check=True)
    # Older releases of micromamba ignore what is in brackets.
    installed = _pins([json.loads(record.read_bytes()) for record in prefix.glob("conda-meta/*.json")])
    if unexpected := sorted(dict(installed.items() - pins.items())):
        shutil.rmtree(prefix)
        raise ValueError(f"not as pinned in {LOCK.name}: {', '.join(unexpected)}")


def lock(*, upgrade: bool) -> None:
    """Pins the programs. Without `upgrade`, only those that changed or lack pins for this architecture."""
    old = json.loads(LOCK.read_bytes())["programs"] if LOCK.exists() else {}
    programs = {}
    for name, wanted in WANTED.items():
        entry = programs[name] = (
            old[name] if old.get(name, {}).get("wanted") == wanted else {"wanted": wanted}
        )
        for machine, subdirectory in ({"x86_64": "win-64"} if name in FOR_WINDOWS else _PLATFORMS).items():
            if upgrade or (machine == platform.machine() and machine not in entry):
                if pins := _solve(wanted, subdirectory):
                    entry[machine] = pins
                else:
                    print(f"Found no {name} for {machine} on conda-forge", file=sys.stderr)
    LOCK.write_text(json.dumps({"version": 1, "programs": programs}, indent=2) + "\n")


def _solve(wanted: list[str], subdirectory: str) -> Pins:
    if not shutil.which("micromamba"):
        sys.exit(f"bin/lock: micromamba is needed to pin {' '.join(wanted)}")
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--dry-run", "--json", "--platform", subdirectory, "--prefix", f"{scratch}/env"]
        done = subprocess.run([*_CREATE, *options, *wanted], stdout=subprocess.PIPE, check=False)
    return {} if done.returncode else _pins(json.loads(done.stdout)["actions"]["LINK"])


def _pins(records: list[dict[str, Any]]) -> Pins:
    return dict(sorted(("{name}={version}={build}".format_map(each), each["sha256"]) for each in records))


if __name__ == "__main__":
    lock(upgrade=bool({"--upgrade", "-U"} & set(sys.argv)))
