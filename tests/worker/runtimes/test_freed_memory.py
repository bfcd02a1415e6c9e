"""Memory that a guest frees goes back to the host."""

import pytest

from space.model.limits import MIB
from tests.harness.waiting import eventually

FILL_MIB = 192
# Carries out one order at a time, and replies with a checksum of the memory that it means to keep.
FILLER = f"""
import mmap, os, zlib
live, spare = [], []
while True:
    order = open("/dev/shm/orders").read().strip()
    if order == "fill":
        for _ in range({FILL_MIB} // 16):
            spare.append(mmap.mmap(-1, 16 * 2**20, mmap.MAP_PRIVATE))
            spare[-1][::4096] = b"x" * 4096
            live.append(os.urandom(4096) * 64)
    if order == "free":
        spare.clear()
    if order == "grow":
        live.append(os.urandom(4096) * 4096)
    with open("/dev/shm/replies", "w") as reply:
        print([zlib.crc32(block) for block in live], file=reply)
"""


def tell(sandbox, order):
    return sandbox.run(f"echo {order} >/dev/shm/orders; cat /dev/shm/replies").check().stdout


def held_mib(server, sandbox):
    return server.machine(sandbox)[1].held_bytes() / MIB


def test_freed_memory_goes_back_and_live_memory_outlasts_a_fork_and_a_wake(server, create):
    sandbox = create()
    sandbox.run("mkfifo /dev/shm/orders /dev/shm/replies").check()
    sandbox.start(["python3", "-S", "-c", FILLER])
    assert tell(sandbox, "check") == "[]\n"
    before = held_mib(server, sandbox)
    checksums = tell(sandbox, "fill")
    assert held_mib(server, sandbox) > before + FILL_MIB * 2 / 3

    tell(sandbox, "free")
    eventually(lambda: held_mib(server, sandbox) < before + FILL_MIB / 3, "the freed memory to go back")
    assert tell(sandbox, "check") == checksums

    checksums = tell(sandbox, "grow")  # Into pages that the host has dropped.
    [child] = sandbox.fork(1)
    assert tell(child, "check") == checksums
    sandbox.suspend()
    sandbox.wake()
    assert tell(sandbox, "check") == checksums


@pytest.mark.exhaustive
def test_an_idle_virtual_machine_gives_its_page_cache_back(server, virtual_machine):
    before = held_mib(server, virtual_machine)
    virtual_machine.run(f"yes | head -c {FILL_MIB}M >/root/file; sync; echo kept >/dev/shm/note").check()
    assert held_mib(server, virtual_machine) > before + FILL_MIB * 2 / 3
    eventually(lambda: held_mib(server, virtual_machine) < before + FILL_MIB / 2, "the cache to go back")
    assert virtual_machine.run("tail -n 1 /root/file; cat /dev/shm/note").stdout == "y\nkept\n"
