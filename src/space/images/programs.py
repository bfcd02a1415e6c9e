"""Copies programs out of a tree of packages, with the shared libraries that they need."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from space.linux.commands import run
from space.linux.libc import loader


def libraries(tree: Path, programs: Iterable[str]) -> set[str]:
    """Returns the paths inside `tree` of the programs' libraries, the loader included."""
    listing = b"".join(run(["chroot", tree, loader(), "--list", program]) for program in programs)
    return {loader(), *re.findall(r"=> (/\S+)", listing.decode())}


def copy_out(tree: Path, path: str, target: Path) -> None:
    """Follows links as a process rooted in `tree` would."""
    source = tree / path.lstrip("/")
    while source.is_symlink():
        link = source.readlink()
        source = tree / link.relative_to("/") if link.is_absolute() else source.parent / link
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def copy_programs(tree: Path, programs: list[str], root: Path) -> None:
    """Makes `root` a root in which these programs run, and nothing else is."""
    for path in [*programs, *libraries(tree, programs)]:
        copy_out(tree, path, root / path.lstrip("/"))


def in_place(root: Path, program: str) -> list[str | Path]:
    """Returns a command that runs a program of `root` on its own libraries, without entering `root`."""
    directories = sorted({str(library.parent) for library in root.rglob("*.so*")})
    return [root / loader().lstrip("/"), "--library-path", ":".join(directories), root / program.lstrip("/")]
