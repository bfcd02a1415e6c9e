"""The programs that a cluster is made of, from Debian and conda-forge."""

import os
from pathlib import Path

import pytest

from space.host import packages, postgres
from space.host.terminal import Terminal
from space.images.cache import Cache
from space.linux import commands
from space.settings import Settings
from tests.harness import conda

CACHE_DIR = Path(
    os.environ.get("SPACE_CACHE_DIR") or Settings.model_fields["cache_dir"].default, "kubernetes"
)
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
    return Cache(CACHE_DIR, Terminal().step)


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
