"""The last release, taken from git's history, with a cache of its own."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from space.images.base import build_base
from space.linux import files
from tests.harness.cache import CACHE_DIR, host_cache
from tests.harness.server import Server

COMMIT = "b62287afda48c571fa633e672af91a12ca4264c0"
FIRECRACKER_DIR = os.environ.get("SPACE_TESTS_RELEASED_FIRECRACKER_DIR", "")
"""Its Firecracker, 1.15.1. Each release refuses any snapshot format but its own in `firecracker_dir`."""

_CHECKOUT = Path(__file__).parents[2]
# Apart from the checkout's entries, so that neither release evicts the other's.
_CACHE_DIR = CACHE_DIR / "releases" / COMMIT[:12]
_UNUSED = re.compile(r"\./usr/(lib/(git-core|python3|[^/]+/perl[^/]*)|share/(perl[^/]*|python-wheels|doc))/")
_ADOPT_BASE = """
import contextlib, pathlib, shutil, sys, types
from space.images.base import build_base
from space.images.cache import Cache
debian = types.SimpleNamespace(bootstrap=lambda target, _: shutil.copy(sys.argv[2], target))
build_base(Cache(pathlib.Path(sys.argv[1]), contextlib.nullcontext), debian)
"""


class Release:
    """Runs it on the data directory and the settings of `server`."""

    def __init__(self, server):
        self._server = server
        self._cache = host_cache(_CACHE_DIR)
        source = self._cache.get("source", COMMIT, "Unpacking the last release", _unpack)
        self.source = source / "src"
        self._env = {"PYTHONPATH": str(self.source), "SPACE_CACHE_DIR": str(_CACHE_DIR)}
        if FIRECRACKER_DIR:
            self._env["SPACE_FIRECRACKER_DIR"] = FIRECRACKER_DIR
        self._python = sys.executable
        if not _pins(source) <= _pins(_CHECKOUT):
            subprocess.run([source / "bin/space", "--version"], check=True)  # Makes its own environment.
            self._python = source / ".venv/bin/python"
        assert self.python("-c", "import space; print(space.__file__)").startswith(str(source))
        self._cache.get("seeded", COMMIT, "Seeding the last release's cache", self._seed_cache)

    def python(self, *arguments):
        return self._server.cli(*arguments, program=(self._python, "-P"), **self._env).stdout

    def cli(self, *arguments):
        return self.python("-m", "space", *arguments)

    def _seed_cache(self, done):
        """With Debian's packages as the checkout fetched them, which saves minutes. It builds the rest."""
        image_builder = self._server.image_builder()
        for entry in CACHE_DIR.glob("v1/packages-*/[!.]*"):
            if re.match("packages-(linux-image|runsc|qemu|node-xterm)", entry.parent.name):
                files.remove(target := _CACHE_DIR / entry.relative_to(CACHE_DIR))
                shutil.copytree(entry, target, symlinks=True, copy_function=files.link_or_copy)
        _copy_without_unused(build_base(image_builder.cache, image_builder.debian)[1], done)
        self.python("-c", _ADOPT_BASE, _CACHE_DIR, done)
        done.write_bytes(b"")


def prepare_for_emulation():
    """Does beforehand what the emulated host cannot download, or would take minutes to build."""
    with tempfile.TemporaryDirectory() as scratch:
        # QEMU works here, and has the same kernel and system image as Firecracker.
        release = Release(Server(Path(scratch), runtimes="qemu"))
        release.cli("setup")
        release.python("-m", "compileall", "-q", release.source)


def _unpack(target):
    target.mkdir()
    git = ["git", "-C", _CHECKOUT, "archive", COMMIT, "bin", "pyproject.toml", "requirements", "src"]
    archived = subprocess.run(git, capture_output=True)
    if archived.returncode:
        pytest.fail(
            f"the upgrade tests need the released commit {COMMIT} in git's history; "
            f"in a shallow clone, run `git fetch --unshallow`. git said: {archived.stderr.decode()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", target], input=archived.stdout, check=True)


def _pins(source):
    return set(re.findall(r"^\S+==\S+", (source / "requirements/runtime.txt").read_text(), re.MULTILINE))


def _copy_without_unused(rootfs, target):
    """Smaller, and with another digest than the checkout's `base`, as a real release's has."""
    with tarfile.open(rootfs) as whole, tarfile.open(target, "w") as kept:
        for member in whole:
            if not (_UNUSED.match(member.name) or (member.islnk() and _UNUSED.match(member.linkname))):
                kept.addfile(member, whole.extractfile(member) if member.isfile() else None)
