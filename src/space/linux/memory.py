"""Copies out the pages that a process has written in its private mapping of a file."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from space.model.errors import HostError

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Whole blocks, or a few rounds would leave the file in so many pieces that cloning it took seconds.
_BLOCK_BYTES = 256 * 1024
# By the top byte of an entry of /proc/PID/pagemap: the page is present or swapped, and not the file's.
_IS_OWN = bytes(int(bool(flags & 0xC0) and not flags & 0x20) for flags in range(256))
_MAPPING = re.compile(r"(\w+)-(\w+) rw.p (\w+) \S+ (\d+) +(.*)")


def write_changes(pids: Iterable[int], mapped: Path, copy: Path) -> None:
    """Updates `copy`, a copy of `mapped`, to what one of `pids` sees there. The process must be paused."""
    status = mapped.stat()
    for pid in pids:
        mappings = sorted(_mappings(pid, mapped.name, status.st_ino))
        if not mappings:
            continue
        # The process picks its mappings, so they must be just the file, once.
        ends = [0, *(offset + size for offset, _, size in mappings)]
        if ends != [*(offset for offset, _, _ in mappings), status.st_size]:
            break
        with Path(f"/proc/{pid}/mem").open("rb", 0) as memory, copy.open("r+b") as target:
            for offset, address, size in mappings:
                for start in _changed_blocks(pid, address, size):
                    target.seek(offset + start)
                    wanted = min(_BLOCK_BYTES, size - start)
                    if target.write(os.pread(memory.fileno(), wanted, address + start)) != wanted:
                        raise HostError("the runtime's memory could not be read")
        return
    raise HostError("the runtime has not mapped its memory file as expected")


def _mappings(pid: int, name: str, inode: int) -> Iterator[tuple[int, int, int]]:
    """Yields the file offset, address and size of each mapping of the file."""
    for line in Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines():
        match = _MAPPING.fullmatch(line)
        if match and int(match[4]) == inode and match[5].removesuffix(" (deleted)").endswith(f"/{name}"):
            start, end, offset = (int(number, 16) for number in match.groups()[:3])
            yield offset, start, end - start


def _changed_blocks(pid: int, address: int, size: int) -> Iterator[int]:
    with Path(f"/proc/{pid}/pagemap").open("rb", 0) as pagemap:
        for start in range(0, size, _BLOCK_BYTES):
            wanted = min(_BLOCK_BYTES, size - start) // _PAGE_BYTES * 8
            entries = os.pread(pagemap.fileno(), wanted, (address + start) // _PAGE_BYTES * 8)
            if len(entries) != wanted:
                raise HostError("the runtime ended while it was being saved")
            if 1 in entries[7::8].translate(_IS_OWN):
                yield start
