"""Uploads and downloads, beside plain TCP over the same kind of link."""

import os
import socket
from contextlib import closing
from pathlib import Path

from space.bench.floors import Bare
from space.bench.report import Row, Series, timed
from space.client import Client
from space.guest.protocol import GUEST_ADDRESS
from space.model.errors import HostError
from space.model.ids import Kind
from space.model.limits import MIB
from space.rpc.agent import Command
from space.worker import network
from space.worker.machine import Machine

_PORT = 5001
_FLAT_MIB = 32
# It takes what comes, or sends as many mebibytes as it is asked for, and touches no file.
_PEER = f"""
import socket
server, block = socket.create_server(("", {_PORT})), bytearray({MIB})
print(flush=True)
while True:
    with server.accept()[0] as peer:
        for _ in range(int.from_bytes(peer.recv(4, socket.MSG_WAITALL))):
            peer.sendall(block)
        while peer.recv_into(block):
            pass
"""


class Transfers:
    def __init__(self, client: Client, bare: Bare, api_pid: int) -> None:
        self._client = client
        self._bare = bare
        self._api = Path(f"/proc/{api_pid}")
        self._block = os.urandom(MIB)

    async def measure(self, size_mib: int, samples: int) -> list[Row]:
        up, down = (
            Row(f"{name}_of_{size_mib}_MiB", Series("ms"), Series("ms")) for name in ("upload", "download")
        )
        growth = Row(f"api_growth_at_{size_mib}_MiB", Series("MiB"), Series("MiB"), under=_FLAT_MIB)
        with self._client.create() as sandbox:
            async with self._bare.prepared() as (machine, start):
                await start()
                command = Command(["python3", "-c", _PEER], {}, None, "root", None)
                async with machine.agent.attach(Kind.SESSION.new(), command) as peer:
                    await peer.next()
                for _ in range(samples):
                    (self._api / "clear_refs").write_text("5")  # Which forgets its peak.
                    before_mib, sizes = self._peak_mib(), list[int]()
                    with timed(up.space):
                        sandbox.files.write("data", (self._block for _ in range(size_mib)))
                    with timed(up.bare):
                        self._plainly(machine, size_mib, 0)
                    with timed(down.space):
                        sandbox.files.read_into("data", lambda part: sizes.append(len(part)))  # noqa: B023
                    with timed(down.bare):
                        received = self._plainly(machine, 0, size_mib)
                    if not sum(sizes) == received == size_mib * MIB:
                        raise HostError(f"{sum(sizes)} and {received} bytes came, not {size_mib * MIB}")
                    growth.space.samples.append(self._peak_mib() - before_mib)
                    sandbox.files.remove("data")
        return [_as_rate(up, size_mib), _as_rate(down, size_mib), growth]

    def _plainly(self, machine: Machine, send_mib: int, receive_mib: int) -> int:
        received, buffer = 0, bytearray(MIB)
        with closing(network.new_socket(machine.slot.network)) as link:
            link.setblocking(True)
            link.connect((GUEST_ADDRESS, _PORT))
            link.sendall(receive_mib.to_bytes(4))
            for _ in range(send_mib):
                link.sendall(self._block)
            link.shutdown(socket.SHUT_WR)
            while size := link.recv_into(buffer):
                received += size
        return received

    def _peak_mib(self) -> float:
        lines = (self._api / "status").read_text().splitlines()
        return next(int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM:"))


def _as_rate(times: Row, size_mib: int) -> Row:
    space, bare = (
        Series("MiB/s", [size_mib / ms * 1000 for ms in side.samples]) for side in (times.space, times.bare)
    )
    return Row(times.name, space, bare, least_of_bare=0.5, floor="raw TCP")
