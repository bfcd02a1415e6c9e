"""A saved copy has exactly what the process sees, however it has written, dropped and replaced its pages."""

import ctypes
import mmap
import os
import random
import shutil

import pytest

from space.linux import memory
from space.model.errors import HostError

PAGE, SIZE = mmap.PAGESIZE, 8 * 2**20
MAP_FIXED = 0x10
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t


def map_at(address, size, fd=-1, offset=0):
    flags = mmap.MAP_PRIVATE | MAP_FIXED | (mmap.MAP_ANONYMOUS if fd < 0 else 0)
    where = (ctypes.c_size_t(address), ctypes.c_size_t(size))
    assert libc.mmap(*where, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, ctypes.c_long(offset)) == address


class Guest:
    """Has a file's two halves in reverse order, with anonymous memory around each."""

    def __init__(self, directory):
        self.file, self.copy = directory / "memory", directory / "copy"
        self.expected = bytearray(random.Random(0).randbytes(SIZE))
        self.file.write_bytes(self.expected)
        shutil.copy(self.file, self.copy)
        self.space = mmap.mmap(-1, SIZE + 3 * PAGE, mmap.MAP_PRIVATE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.space))
        with self.file.open("rb") as file:
            for offset in (0, SIZE // 2):
                map_at(self.address(offset), SIZE // 2, file.fileno(), offset)
        self.mapping = memory.find_mapping([os.getpid()], self.file)

    def address(self, offset):
        return self.base + (
            offset + SIZE // 2 + 2 * PAGE if offset < SIZE // 2 else offset - SIZE // 2 + PAGE
        )

    def write(self, offset, data):
        ctypes.memmove(self.address(offset), data, len(data))
        self.expected[offset : offset + len(data)] = data

    def replace(self, offset, size):
        """As Firecracker discards."""
        map_at(self.address(offset), size)
        self.expected[offset : offset + size] = bytes(size)

    def saved(self):
        memory.write_changes(self.mapping, self.file, self.copy)
        return self.copy.read_bytes()


@pytest.fixture
def guest(tmp_path):
    made = Guest(tmp_path)
    with made.space:
        yield made


@pytest.mark.parametrize("seed", range(12))
def test_the_copy_is_what_the_process_sees(guest, seed):
    chance = random.Random(seed)
    for _ in range(chance.randrange(1, 40)):
        unit = chance.choice([PAGE, 2**18, 2**20])
        offset = chance.randrange(0, SIZE, unit)
        size = min(unit * chance.choice([1, 2, 70]), SIZE // 2 - offset % (SIZE // 2))
        if chance.random() < 0.4:
            guest.replace(offset, size)
        else:
            guest.write(offset, chance.choice([bytes(PAGE), chance.randbytes(9)]))
    saved = guest.saved()
    assert [
        at for at in range(0, SIZE, PAGE) if saved[at : at + PAGE] != guest.expected[at : at + PAGE]
    ] == []


def test_memory_that_was_all_replaced_takes_no_room(guest):
    for offset in (0, SIZE // 2):
        guest.replace(offset, SIZE // 2)
        guest.write(offset, b"\0")
    assert not any(guest.saved())
    assert guest.copy.stat().st_blocks * 512 < SIZE // 32


@pytest.mark.parametrize("name", ["memory", "copy"], ids=["another part of the file", "another file"])
def test_anything_else_in_the_mapping_is_refused(guest, name):
    with guest.file.with_name(name).open("rb") as file:
        map_at(guest.address(PAGE), PAGE, file.fileno(), 0 if name == "memory" else PAGE)
    with pytest.raises(HostError, match="has not mapped its memory file as expected"):
        guest.saved()
