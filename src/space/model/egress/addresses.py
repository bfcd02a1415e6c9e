"""Addresses that no sandbox's policy can open."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

# From IANA's special-purpose registries. Not `is_global`, which differs between Python's releases.
_SPECIAL = {
    ip_network(network): kind
    for kind, networks in {
        "a loopback address": "127.0.0.0/8 ::1/128",
        "a link-local or cloud metadata address": (
            "169.254.0.0/16 168.63.129.16/32 100.100.100.200/32 fe80::/10 fd00:ec2::/32"
        ),
        "a sandbox's own address": "192.0.0.0/24 0.0.0.0/8",
        "a private address": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7",
        "a reserved address": (
            "192.0.2.0/24 192.88.99.0/24 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 "
            # All but 2000::/3; then Teredo, documentation and 6to4. Tunnels can spell any address.
            "::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        ),
    }.items()
    for network in networks.split()
}
_OPENED_ONLY_BY_NAME = ("a loopback address", "a link-local or cloud metadata address")


def is_private(address: Address) -> bool:
    return special_kind(address) in ("a private address", "a reserved address")


def is_special(network: Network) -> bool:
    """Whether no part of the network is on the public internet."""
    return any(network[0] in special and network[-1] in special for special in _SPECIAL)


def unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def special_kind(address: Address) -> str | None:
    """Describes a special-purpose address. Returns None for one on the public internet."""
    address = unmapped(address)
    return next((kind for network, kind in _SPECIAL.items() if address in network), None)


def is_opened(address: Address, opened: Iterable[Network]) -> bool:
    """Whether the operator opened an address. Loopback and metadata need a range that lies inside them."""
    address = unmapped(address)
    kind = special_kind(address)
    return kind != "a sandbox's own address" and any(
        address in network
        and (
            kind not in _OPENED_ONLY_BY_NAME or special_kind(network[0]) == special_kind(network[-1]) == kind
        )
        for network in opened
    )
