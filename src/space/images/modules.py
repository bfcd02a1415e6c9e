"""The kernel modules that a virtual machine loads when something first needs them.

They are on the system image, so a guest that uses none pays nothing for them.
"""

import re
import shutil
from fnmatch import fnmatch
from pathlib import Path

from space.images import kernel

# For containers. Not every module, since any user can have the kernel load one.
_PATTERNS = (
    "overlay fuse bridge br_netfilter veth tun dummy macvlan ipvlan "
    "x_tables ip_tables ip6_tables iptable_* ip6table_* ipt_* ip6t_* xt_* "
    "nfnetlink nf_tables nft_* nf_nat nf_conntrack nf_conntrack_netlink"
)
_PLAIN_NAME = re.compile(r"[\w:-]+", re.ASCII)


def add_modules(modules_dir: Path, system: Path) -> None:
    """Adds the modules to a system tree, with the `modprobe` that loads them."""
    (directory := system / "modules").mkdir()
    available = kernel.find_modules(modules_dir)
    wanted = [name for name in sorted(available) if any(fnmatch(name, each) for each in _PATTERNS.split())]
    load_orders: dict[str, list[str]] = {}
    for name in kernel.unpack_modules(modules_dir, tuple(wanted), directory):
        module = (directory / f"{name}.ko").read_bytes()
        before = [each for other in kernel.dependencies(module) for each in load_orders.get(other, [])]
        for alias in (name, *kernel.module_info(module, "alias")):
            if _PLAIN_NAME.fullmatch(alias):  # The others are patterns for hardware.
                load_orders.setdefault(alias.replace("-", "_"), []).extend([*before, name])
    (directory / "index").write_text(
        "".join(f"{alias} {' '.join(dict.fromkeys(order))}\n" for alias, order in sorted(load_orders.items()))
    )
    shutil.copyfile(kernel.SCRIPTS / "modprobe.sh", system / "bin/modprobe")
    (system / "bin/modprobe").chmod(0o755)
