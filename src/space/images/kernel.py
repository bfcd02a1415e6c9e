"""The guest kernel and its initramfs, from Debian's cloud kernel or the operator's."""

import gzip
import lzma
import re
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

from space.guest import protocol
from space.linux.commands import run
from space.model.errors import HostError

PROBE_ARGUMENT = "space_probe=1"
"""Makes the initramfs print PROBE_REPLY, run one line from the console, and end the machine."""
PROBE_REPLY = "space: the guest runs"

SCRIPTS = Path(__file__).with_name("scripts")

_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "ext4", "crc32c_generic", "loop")
_GZIP = b"\x1f\x8b"


def build_kernel(source: Path, target: Path) -> None:
    """Writes the kernel uncompressed, since a microVM has no firmware to run its decompressor."""
    image = source.read_bytes() if source.is_file() else b""
    if image[0x202:0x206] == b"HdrS":
        # Documentation/arch/x86/boot.rst.
        offset, length = struct.unpack_from("<II", image, 0x248)
        start = (image[0x1F1] + 1) * 512 + offset
        image = image[start : start + length]
        if not image.startswith(_GZIP):
            image = image[:-4]  # The unpacked size, which only gzip takes for its own.
    image = _decompressed(image)
    if not image.startswith(b"\x7fELF") and image[0x38:0x3C] != b"ARM\x64":
        raise HostError(f"{source} is not a Linux kernel, plain or compressed with gzip, xz or zstd")
    target.write_bytes(image)


def build_initramfs(busybox: Path, modules_dir: Path | None, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name in ("dev", "proc", "sys", "root"):
            (root / name).mkdir()
        shutil.copy(busybox, root)
        shutil.copy(SCRIPTS / "initramfs.sh", root / "init")
        (root / "init").chmod(0o755)
        modules = unpack_modules(modules_dir, _MODULES, root) if modules_dir else []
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


def unpack_modules(modules_dir: Path, wanted: tuple[str, ...], directory: Path) -> list[str]:
    """Unpacks the wanted modules that are not built in, and their dependencies. Returns the load order."""
    available = find_modules(modules_dir)
    order: list[str] = []

    def add(name: str) -> None:
        if name in available and name not in order:
            module = _decompressed(available[name].read_bytes())
            for other in dependencies(module):
                add(other)
            (directory / f"{name}.ko").write_bytes(module)
            order.append(name)

    for name in wanted:
        add(name)
    return order


def find_modules(modules_dir: Path) -> dict[str, Path]:
    return {path.name.partition(".")[0].replace("-", "_"): path for path in modules_dir.rglob("*.ko*")}


def dependencies(module: bytes) -> list[str]:
    return [name for needs in module_info(module, "depends") for name in needs.replace("-", "_").split(",")]


def module_info(module: bytes, key: str) -> list[str]:
    return [value.decode(errors="replace") for value in re.findall(rb"\0%b=([^\0]*)" % key.encode(), module)]


def _decompressed(data: bytes) -> bytes:
    try:
        if data.startswith(_GZIP):
            return gzip.decompress(data)
        if data.startswith(b"\xfd7zXZ"):
            return lzma.decompress(data)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise HostError(f"the kernel or one of its modules is damaged: {error}") from None
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return run(["zstd", "--decompress", "--stdout"], stdin=data)
    return data
