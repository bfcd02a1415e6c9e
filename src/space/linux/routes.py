"""Queries the kernel's routing table."""

import socket
import struct
from ipaddress import IPv4Address

# From <linux/rtnetlink.h>: nlmsghdr, rtmsg, and one rtattr.
_REQUEST = struct.Struct("=IHHII BBBBBBBBI HH4s")
_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST, _RTA_DST, _RTN_UNICAST = 24, 26, 1, 1, 1
_TYPE_OFFSET = 23


def is_local(address: IPv4Address) -> bool:
    """Whether the address is routed to this host itself. It is never cached, since addresses change."""
    header = (_REQUEST.size, _RTM_GETROUTE, _NLM_F_REQUEST, 0, 0)
    request = _REQUEST.pack(*header, socket.AF_INET, 32, *[0] * 7, 8, _RTA_DST, address.packed)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(request)
        reply = kernel.recv(4096)
    # Any other reply says that there is no route at all.
    return struct.unpack_from("=H", reply, 4)[0] == _RTM_NEWROUTE and reply[_TYPE_OFFSET] != _RTN_UNICAST
