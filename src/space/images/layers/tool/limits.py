"""Limits on what an archive may hold, and the error that rejects one."""

MIB = 1024 * 1024

MAX_LAYERS = 256
# The options of an overlay's mount name each layer, and must fit in one page.
MAX_TEMPLATE_LAYERS = 32
# What a template's upper layers may hide of its lower ones, if that is more than the template's own size.
MAX_HIDDEN_BYTES = 256 * MIB
MAX_ENTRIES = 1_000_000
# Names, link targets and attributes, all told. With the entries, this is what must fit in memory.
MAX_METADATA_BYTES = 256 * MIB
MAX_WINDOW_BYTES = 256 * MIB

# The kernel's, but for a path, which leaves room for the directory that it is unpacked in.
MAX_PATH_BYTES = 4000
MAX_NAME_BYTES = 255
MAX_TARGET_BYTES = 4095
MAX_SYMLINK_HOPS = 40
MAX_XATTR_BYTES = 65_536
MAX_ID = 2**32 - 2

MAX_DEPTH = 256
# Symlinks and wildcards multiply the work that one name costs.
MAX_STEPS = 20_000_000

MAX_HEADER_BYTES = MIB  # As in Go's archive/tar, which reads and writes most layers.
MAX_HEADERS_PER_MEMBER = 8

MAX_DOCUMENT_BYTES = 4 * MIB
MAX_DOCUMENT_DEPTH = 64
MAX_MANIFESTS = 256
MAX_INDEX_DEPTH = 4
MAX_PATTERNS = 1024


class BadArchive(Exception):
    """The input is at fault."""


class Budget:
    def __init__(self, limit: int, message: str) -> None:
        self._left = limit
        self._message = message

    def spend(self, amount: int = 1) -> None:
        self._left -= amount
        if self._left < 0:
            raise BadArchive(self._message)


def quoted(name: object) -> str:
    text = name.decode(errors="backslashreplace") if isinstance(name, bytes) else str(name)
    text = text.encode(errors="backslashreplace").decode()
    return f"'{text[:200]}...'" if len(text) > 200 else f"'{text}'"


def format_size(size: int) -> str:
    return f"{size} bytes" if size % MIB else f"{size // MIB} MiB"
