"""A sandbox's network: a namespace that holds its one link and no route out."""

import fcntl
import os
import socket
import struct
from contextlib import ExitStack

from space.guest.protocol import GUEST_ADDRESS, HOST_ADDRESS, PREFIX_LENGTH
from space.linux.commands import run
from space.linux.netns import NetworkNamespace

LINK = "guest"
# The same everywhere, like the addresses, so that a snapshot's neighbour table stays true.
HOST_MAC = "02:00:00:00:00:01"
GUEST_MAC = "02:00:00:00:00:02"

# From <linux/if_tun.h>.
_TUNSETIFF = 0x400454CA
_TAP_WITH_OFFLOADS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR

_HOST_END = (
    f"link set {LINK} address {HOST_MAC} addrgenmode none",
    f"address add {HOST_ADDRESS}/{PREFIX_LENGTH} dev {LINK}",
    f"link set {LINK} up",
    f"neighbour add {GUEST_ADDRESS} lladdr {GUEST_MAC} dev {LINK} nud permanent",
)
_GUEST_END = (
    "link set lo up",
    f"link set eth0 address {GUEST_MAC} addrgenmode none",
    f"address add {GUEST_ADDRESS}/{PREFIX_LENGTH} dev eth0",
    "link set eth0 up",
    f"neighbour add {HOST_ADDRESS} lladdr {HOST_MAC} dev eth0 nud permanent",
    f"route add default via {HOST_ADDRESS}",
)

_GATEWAY_PORT = 15_001

# The rest is refused, not dropped, so that a program that tries QUIC or ping gives up at once.
# The rate bounds the entries that a guest can put in the host's connection table.
_RULES = f"""
table inet space {{
    chain from_guest {{
        type filter hook prerouting priority mangle; policy drop;
        meta nfproto ipv6 drop
        ip saddr != {GUEST_ADDRESS} drop
        ct state established,related accept
        limit rate over 1000/second burst 2000 packets drop
        ct state new tcp flags & (syn | ack) == syn accept
        ct state new udp dport 53 accept
        meta l4proto tcp reject with tcp reset
        reject with icmp port-unreachable
    }}
    chain to_gateway {{
        type nat hook prerouting priority dstnat;
        meta l4proto {{ tcp, udp }} redirect to :{_GATEWAY_PORT}
    }}
}}
# Each address that asks takes a place in a neighbour table that the whole host shares.
table arp space {{
    chain from_guest {{
        type filter hook input priority filter; policy drop;
        arp saddr ip {GUEST_ADDRESS} accept
    }}
}}
"""


def seal(namespace: NetworkNamespace) -> None:
    """Installs the firewall rules, before the link exists. It blocks, as do `add_tap` and `add_veth`."""
    namespace.call(lambda: run(["nft", "-f", "-"], stdin=_RULES.encode()))


def add_tap(namespace: NetworkNamespace, uid: int) -> None:
    _configure(namespace, f"tuntap add dev {LINK} mode tap user {uid} vnet_hdr", *_HOST_END)


def add_veth(namespace: NetworkNamespace) -> NetworkNamespace:
    """Returns a new namespace with the link's other end, for a runtime that takes over a whole namespace."""
    guest_network = NetworkNamespace.create()
    try:
        _configure(
            namespace, f"link add {LINK} type veth peer name eth0 netns {guest_network.path}", *_HOST_END
        )
        _configure(guest_network, *_GUEST_END)
    except BaseException:
        guest_network.close()
        raise
    return guest_network


def listen(namespace: NetworkNamespace) -> list[socket.socket]:
    """Opens the listeners that are the guest's only way out. While nobody holds them, it has none."""
    return namespace.call(_listen)


def _listen() -> list[socket.socket]:
    with ExitStack() as undo:
        tcp = undo.enter_context(socket.create_server((HOST_ADDRESS, _GATEWAY_PORT), backlog=512))
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        udp = undo.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        udp.bind((HOST_ADDRESS, _GATEWAY_PORT))
        undo.pop_all()
    return [tcp, udp]


def open_tap(namespace: NetworkNamespace) -> int:
    """Opens the tap for a VMM that takes a descriptor, and so needs no /dev/net/tun in its jail."""
    with namespace.entered():
        fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", LINK.encode(), _TAP_WITH_OFFLOADS))
    except OSError:
        os.close(fd)
        raise
    return fd


def new_socket(namespace: NetworkNamespace) -> socket.socket:
    """Returns a TCP socket that can reach this guest and nothing else."""
    tcp = namespace.call(lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
    tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tcp


def _configure(namespace: NetworkNamespace, *commands: str) -> None:
    namespace.call(lambda: run(["ip", "-batch", "-"], stdin="\n".join(commands).encode()))
