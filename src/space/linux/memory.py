"""Copies out what a process has changed in its private mapping of a file."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from space.linux import libc
from space.model.errors import HostError

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Whole blocks, or a few rounds would leave the file in so many pieces that cloning it took seconds.
_BLOCK_BYTES = 256 * 1024
_SCAN_BYTES = 256 * _BLOCK_BYTES
_ZEROS = bytes(_BLOCK_BYTES)
# By the top byte of an entry of /proc/PID/pagemap: the page is present or swapped, and not the file's.
_IS_OWN = bytes(int(bool(flags & 0xC0) and not flags & 0x20) for flags in range(256))
_AREA = re.compile(r"(\w+)-(\w+) rw.p (\w+) \S+ (\d+) +(.*)")
_UNEXPECTED = "the runtime has not mapped its memory file as expected"


@dataclass(frozen=True, order=True)
class Region:
    offset: int
    address: int
    size: int


@dataclass(frozen=True)
class Mapping:
    """Where a process has mapped a file."""

    pid: int
    regions: list[Region]


class _Area(NamedTuple):
    """A line of /proc/PID/maps. Anonymous memory has the inode 0."""

    start: int
    end: int
    offset: int
    inode: int
    path: str


def find_mapping(pids: Iterable[int], mapped: Path) -> Mapping:
    """Finds the file in one of `pids`, which must not yet have replaced any of it with anonymous memory."""
    status = mapped.stat()
    for pid in pids:
        regions = sorted(
            Region(area.offset, area.start, area.end - area.start)
            for area in _areas(pid)
            if area.inode == status.st_ino and area.path.endswith(f"/{mapped.name}")
        )
        if regions:
            # The process picks its mappings, so they must be just the file, once.
            ends = [0, *(region.offset + region.size for region in regions)]
            if ends == [*(region.offset for region in regions), status.st_size]:
                return Mapping(pid, regions)
            break
    raise HostError(_UNEXPECTED)


def write_changes(mapping: Mapping, mapped: Path, copy: Path) -> None:
    """Updates `copy`, a copy of `mapped`, to what the process sees there. The process must be paused."""
    with Path(f"/proc/{mapping.pid}/mem").open("rb", 0) as memory, copy.open("r+b", 0) as target:
        for region in mapping.regions:
            holes: set[int] = set()
            changed = set(_written_blocks(mapping.pid, region))
            # A guest picks these ranges, so nothing smaller than a block is kept or written for them.
            for start, end in _replaced_ranges(mapping.pid, region, mapped.stat().st_ino):
                first, last = start + -start % _BLOCK_BYTES, end - end % _BLOCK_BYTES
                changed.update(edge - edge % _BLOCK_BYTES for edge in (start, end) if edge % _BLOCK_BYTES)
                if first < last:
                    libc.punch_hole(target.fileno(), region.offset + first, last - first)
                    holes.update(range(first, last, _BLOCK_BYTES))
            for start in sorted(changed):
                wanted = min(_BLOCK_BYTES, region.size - start)
                block = os.pread(memory.fileno(), wanted, region.address + start)
                if start in holes and block == _ZEROS:
                    continue
                if os.pwrite(target.fileno(), block, region.offset + start) != wanted:
                    raise HostError("the runtime's memory could not be copied")


def written_bytes(mapping: Mapping) -> int:
    """Returns how much `write_changes` writes for the pages that the process has written."""
    return sum(_BLOCK_BYTES for region in mapping.regions for _ in _written_blocks(mapping.pid, region))


def _areas(pid: int) -> Iterator[_Area]:
    """Yields the process's private, writable areas, in the order of their addresses."""
    with Path(f"/proc/{pid}/maps").open(errors="replace") as lines:
        for line in lines:
            if match := _AREA.match(line):
                start, end, offset = (int(number, 16) for number in match.groups()[:3])
                yield _Area(start, end, offset, int(match[4]), match[5].removesuffix(" (deleted)"))


def _replaced_ranges(pid: int, region: Region, inode: int) -> Iterator[tuple[int, int]]:
    """Yields the parts of the region that are now anonymous memory, counted from its start."""
    reached = 0
    for area in _areas(pid):
        # The kernel merges an anonymous area with its neighbours, even those outside the region.
        start, end = max(area.start - region.address, reached), min(area.end - region.address, region.size)
        if start < end:
            is_in_place = area.inode == inode and area.offset - area.start == region.offset - region.address
            if start != reached or (area.inode and not is_in_place):
                break
            reached = end
            if not area.inode:
                yield start, end
    if reached != region.size:
        raise HostError(_UNEXPECTED)


def _written_blocks(pid: int, region: Region) -> Iterator[int]:
    with Path(f"/proc/{pid}/pagemap").open("rb", 0) as pagemap:
        for start in range(0, region.size, _SCAN_BYTES):
            wanted = min(_SCAN_BYTES, region.size - start) // _PAGE_BYTES * 8
            entries = os.pread(pagemap.fileno(), wanted, (region.address + start) // _PAGE_BYTES * 8)
            if len(entries) != wanted:
                raise HostError("the runtime ended while it was being saved")
            is_own, pages = entries[7::8].translate(_IS_OWN), _BLOCK_BYTES // _PAGE_BYTES
            for page in range(0, len(is_own), pages):
                if 1 in is_own[page : page + pages]:
                    yield start + page * _PAGE_BYTES
