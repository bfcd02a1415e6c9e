"""The programs that a cluster is made of, from Debian and conda-forge."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from space.host import packages, postgres
from space.host.terminal import Terminal
from space.images.cache import Cache
from space.linux import commands
from space.settings import Settings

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
    return _from_conda("helm", ["kubernetes-helm=4"], ["helm"]) / "helm"


def kubernetes():
    """A directory of programs."""
    servers = [f"kube-{name}" for name in ("apiserver", "controller-manager", "scheduler", "proxy")]
    wanted = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
    return _from_conda("kubernetes", wanted, [*servers, "kubelet", "kubectl", "etcd"])


def install_host_packages():
    missing = [package for program, package in _DEBIAN.items() if not commands.find(program)]
    missing += [] if postgres.installed_versions() else ["postgresql"]
    if missing and not commands.find("apt-get"):
        pytest.skip(f"needs {', '.join(missing)}, or apt to install them")
    packages.install(missing, Terminal(assume_yes=True))


def _from_conda(name, wanted, programs):
    def install(target):
        if not shutil.which("micromamba"):
            pytest.skip(f"needs micromamba to install {name}")
        with tempfile.TemporaryDirectory() as scratch:
            create = ["create", "--quiet", "--yes", "--prefix", f"{scratch}/env", "-c", "conda-forge"]
            subprocess.run(["micromamba", *create, *wanted], check=True)
            target.mkdir()
            for program in programs:
                shutil.copy(Path(scratch, "env/bin", program), target)

    return cache().get(f"download-{name}", [wanted, programs], f"Installing {name}", install)
