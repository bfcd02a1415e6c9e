"""The guest kernel and its initramfs, from Debian's cloud kernel."""

import lzma
import re
import shutil
import struct
import tempfile
from pathlib import Path

from space.guest import protocol
from space.linux.commands import run

PROBE_ARGUMENT = "space_probe=1"
"""Makes the initramfs print PROBE_REPLY and end the machine."""
PROBE_REPLY = "space: the guest runs"

SCRIPTS = Path(__file__).with_name("scripts")

_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net")


def build_kernel(packages: Path, target: Path) -> None:
    """Uncompressed, since a microVM has no firmware to run the kernel's own decompressor."""
    image = next(packages.glob("boot/vmlinuz-*")).read_bytes()
    if image[0x202:0x206] == b"HdrS":
        # Documentation/arch/x86/boot.rst. The payload ends in four bytes that give its unpacked size.
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        image = run(["zstd", "--decompress", "--stdout"], stdin=image[start : start + length - 4])
    target.write_bytes(image)


def build_initramfs(packages: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name in ("dev", "proc", "sys", "root"):
            (root / name).mkdir()
        shutil.copy(packages / "usr/bin/busybox", root)
        shutil.copy(SCRIPTS / "initramfs.sh", root / "init")
        (root / "init").chmod(0o755)
        modules = unpack_modules(packages, _MODULES, root)
        (root / "settings").write_text(
            f"modules='{' '.join(modules)}'\n"
            f"guest_address={protocol.GUEST_ADDRESS}/{protocol.PREFIX_LENGTH}\n"
            f"host_address={protocol.HOST_ADDRESS}\n"
            f"probe_reply='{PROBE_REPLY}'\n"
        )
        target.write_bytes(pack_initramfs(root))


def pack_initramfs(root: Path) -> bytes:
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    return run([root / "busybox", "cpio", "-o", "-H", "newc"], stdin=names.encode(), cwd=root)


def unpack_modules(packages: Path, wanted: tuple[str, ...], directory: Path) -> list[str]:
    """Those that are not built in and all that they need, in the order in which they load."""
    available = {
        path.name.removesuffix(".ko.xz").replace("-", "_"): path
        for path in (packages / "usr/lib/modules").rglob("*.ko.xz")
    }
    order: list[str] = []

    def add(name: str) -> None:
        if name in available and name not in order:
            module = lzma.decompress(available[name].read_bytes())
            for needs in re.findall(rb"\0depends=([^\0]*)", module):
                for other in needs.decode().replace("-", "_").split(","):
                    add(other)
            (directory / f"{name}.ko").write_bytes(module)
            order.append(name)

    for name in wanted:
        add(name)
    return order
