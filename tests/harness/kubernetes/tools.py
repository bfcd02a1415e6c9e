"""The programs that a cluster is made of, from Debian and conda-forge."""

import pytest

from space.host import packages, postgres
from space.host.terminal import Terminal
from space.linux import commands
from tests.harness import conda
from tests.harness.cache import CACHE_DIR as HOST_CACHE_DIR
from tests.harness.cache import host_cache

CACHE_DIR = HOST_CACHE_DIR / "kubernetes"
"""Apart from Space's own entries, which `space setup --refresh` clears."""

_DEBIAN = {
    "/usr/lib/cni/ptp": "containernetworking-plugins",
    "buildah": "buildah",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "ip": "iproute2",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "nft": "nftables",
    "openssl": "openssl",
    "runc": "runc",
}


def cache():
    return host_cache(CACHE_DIR)


def helm():
    return conda.installed(cache(), "helm", ["helm"]) / "helm"


def kubernetes():
    """A directory of programs."""
    servers = [f"kube-{name}" for name in ("apiserver", "controller-manager", "scheduler", "proxy")]
    return conda.installed(cache(), "kubernetes", [*servers, "kubelet", "kubectl", "etcd"])


def install_host_packages():
    missing = [package for program, package in _DEBIAN.items() if not commands.find(program)]
    missing += [] if postgres.installed_versions() else ["postgresql"]
    if missing and not commands.find("apt-get"):
        pytest.skip(f"needs {', '.join(missing)}, or apt to install them")
    packages.install(missing, Terminal(assume_yes=True))
