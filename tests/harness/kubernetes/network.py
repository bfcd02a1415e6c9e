"""The cluster's wiring. The control plane is every node's router, and has no route out."""

import subprocess

from space.linux.netns import NetworkNamespace
from tests.harness.lab import RESOLVER, SHARED, ip

CONTROL = "10.77.0.1"
PODS, SERVICES = "10.78.0.0/16", "10.79.0.0/24"
NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12"}
POD_RANGES = {"n1": "10.78.1.0/24", "n2": "10.78.2.0/24"}
ORIGIN = SHARED


def wire(stack):
    """The network namespace of `control` and of each node."""
    namespaces = {}
    for name in ("control", *NODES):
        namespaces[name] = NetworkNamespace.create()
        stack.callback(namespaces[name].close)
        with namespaces[name].entered():
            subprocess.run(["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"], check=True)
        ip(namespaces[name], "link set lo up")
    ip(
        namespaces["control"],
        "link add br0 address 02:00:00:00:00:01 up type bridge",
        f"address add {CONTROL}/24 dev br0",
        *(f"address add {address}/32 dev lo" for address in (ORIGIN, RESOLVER)),
        f"route add {SERVICES} dev br0",
    )
    for name, address in NODES.items():
        ip(
            namespaces["control"],
            f"link add {name} up master br0 type veth peer name eth0 netns {namespaces[name].path}",
            f"route add {POD_RANGES[name]} via {address}",
        )
        ip(
            namespaces[name],
            f"address add {address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {CONTROL}",
            *(f"route add {POD_RANGES[other]} via {NODES[other]}" for other in NODES if other != name),
        )
    return namespaces
