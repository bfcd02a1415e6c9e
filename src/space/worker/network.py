"""A sandbox's network: a namespace that holds its one link and no route out."""

import fcntl
import os
import socket
import struct

from space.guest.protocol import GUEST_ADDRESS, HOST_ADDRESS, PORT, PREFIX_LENGTH
from space.linux.commands import run
from space.linux.netns import NetworkNamespace

LINK = "guest"
# The same everywhere, like the addresses, so that a snapshot's neighbour table stays true.
HOST_MAC = "02:00:00:00:00:01"
GUEST_MAC = "02:00:00:00:00:02"

# From <linux/if_tun.h>.
_TUNSETIFF = 0x400454CA
_TAP_WITH_OFFLOADS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR

# Refused, not dropped, so that a program that wants the internet fails at once.
_RULES = f"""
table inet space {{
    chain from_guest {{
        type filter hook prerouting priority filter; policy drop;
        ip saddr {GUEST_ADDRESS} ip daddr {HOST_ADDRESS} tcp sport {PORT} accept
        ip saddr {GUEST_ADDRESS} meta l4proto tcp reject with tcp reset
        ip saddr {GUEST_ADDRESS} reject with icmp admin-prohibited
    }}
}}
"""


def seal(namespace: NetworkNamespace, uid: int) -> None:
    """Makes the link in a new namespace. It blocks; the rules are in force before the link exists."""
    commands = f"""
        tuntap add dev {LINK} mode tap user {uid} vnet_hdr
        link set {LINK} address {HOST_MAC} addrgenmode none
        address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {LINK}
        link set {LINK} up
        neighbour add {GUEST_ADDRESS} lladdr {GUEST_MAC} dev {LINK} nud permanent
    """
    with namespace.entered():
        run(["nft", "-f", "-"], stdin=_RULES.encode())
        run(["ip", "-batch", "-"], stdin=commands.encode())


def open_tap(namespace: NetworkNamespace) -> int:
    """For a VMM that takes a descriptor, and so needs no /dev/net/tun in its jail."""
    with namespace.entered():
        fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", LINK.encode(), _TAP_WITH_OFFLOADS))
    except OSError:
        os.close(fd)
        raise
    return fd


def new_socket(namespace: NetworkNamespace) -> socket.socket:
    """A TCP socket that can reach this guest and nothing else."""
    with namespace.entered():
        made = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made
