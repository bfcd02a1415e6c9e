"""Lends a container's files the gateway's certificate, and takes it back so that no image keeps it.

A mount would leave nothing behind, but `update-ca-certificates` could not replace a mounted bundle.
A container's links are absolute, so the caller must have made its files the root directory.
"""

import os
from contextlib import suppress
from pathlib import Path

from space.guest import java
from space.guest.trust import ANCHORS, BUNDLE, OTHER_BUNDLES

_BEGIN, _END = b"\n# Lent by the sandbox\n", b"# End of what was lent\n"


def lend(certificate: bytes, authorities: bytes) -> list[str]:
    """An image that has no bundle gets `authorities` too. Returns the directories that it made."""
    made: list[str] = []
    try:
        _add(certificate, authorities, made)
    except OSError:  # The container runs without a loan, so nothing would take back a part of one.
        take_back(certificate, made)
        raise
    return made


def _add(certificate: bytes, authorities: bytes, made: list[str]) -> None:
    for anchor in map(Path, ANCHORS):
        if anchor == Path(ANCHORS[0]) or anchor.parent.is_dir():
            made += _make_parents(anchor)
            anchor.write_bytes(certificate)
    for bundle in _bundles():
        if certificate not in (listed := bundle.read_bytes()):
            _rewrite(bundle, listed + _BEGIN + certificate + _END)
    if not os.path.lexists(BUNDLE):
        other = next((bundle.read_bytes() for bundle in _bundles()), authorities)
        made += _make_parents(Path(BUNDLE))
        Path(BUNDLE).write_bytes(_BEGIN + other.replace(_BEGIN, b"\n").replace(_END, b"") + _END)
    java.add_to_stores(certificate)


def take_back(certificate: bytes, made: list[str]) -> None:
    """Keeps what the container has added, and a bundle that it has made anew."""
    is_made_anew = Path(BUNDLE).is_file() and _BEGIN not in Path(BUNDLE).read_bytes()
    for store, original in java.original_files(certificate).items():
        if original and original != store.read_bytes():
            _rewrite(store, original)
    for bundle in _bundles():
        before, begin, rest = (listed := bundle.read_bytes()).partition(_BEGIN)
        own = before + rest.partition(_END)[2] if begin and _END in rest else listed
        if not (own := own.replace(certificate, b"")) and bundle == Path(BUNDLE).resolve() and begin:
            bundle.unlink()
        elif own != listed:
            _rewrite(bundle, own)
    for anchor in map(Path, ANCHORS):
        with suppress(OSError):
            if anchor.read_bytes() == certificate:
                anchor.unlink()
    _remove_links()
    if not is_made_anew:  # Or ca-certificates may have been installed, which counts on them.
        for directory in reversed(made):
            with suppress(OSError):
                Path(directory).rmdir()


def _bundles() -> set[Path]:
    return {path.resolve() for path in map(Path, (BUNDLE, *OTHER_BUNDLES)) if path.is_file()}


def _make_parents(path: Path) -> list[str]:
    missing = [parent for parent in reversed(path.parents) if not parent.exists()]
    for directory in missing:
        directory.mkdir()
    return list(map(str, missing))


def _rewrite(path: Path, content: bytes) -> None:
    """In place, so that a full disk cannot cost the image its own authorities."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _remove_links() -> None:
    """`update-ca-certificates` links a name to the anchor, and a hash to that name."""
    with suppress(OSError), os.scandir(Path(BUNDLE).parent) as entries:
        targets = {entry.name: str(Path(entry).readlink()) for entry in entries if entry.is_symlink()}
        for name, target in targets.items():
            if targets.get(target, target) in ANCHORS and not Path(targets.get(target, target)).exists():
                Path(BUNDLE).with_name(name).unlink()
