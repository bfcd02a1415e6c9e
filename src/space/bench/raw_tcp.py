"""Plain TCP over a machine's link: the baseline for everything that moves bytes."""

import socket
from contextlib import closing

from space.guest.protocol import GUEST_ADDRESS
from space.model.ids import IdKind
from space.model.limits import MIB
from space.rpc.agent.client import CommandSpec
from space.worker.machines import network
from space.worker.machines.machine import Machine

_PORT = 5001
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


async def start_peer(machine: Machine) -> None:
    command = CommandSpec(["python3", "-c", _PEER], {}, None, "root", None)
    async with machine.agent.attach(IdKind.SESSION.new(), command) as peer:
        await peer.next()


def exchange(machine: Machine, send_mib: int, receive_mib: int) -> int:
    """Returns how many bytes it received."""
    received, buffer = 0, bytearray(MIB)
    with closing(network.new_socket(machine.slot.network)) as link:
        link.setblocking(True)
        link.connect((GUEST_ADDRESS, _PORT))
        link.sendall(receive_mib.to_bytes(4))
        for _ in range(send_mib):
            link.sendall(buffer)
        link.shutdown(socket.SHUT_WR)
        while size := link.recv_into(buffer):
            received += size
    return received
