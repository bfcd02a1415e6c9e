"""The interpreter's bounds. docs/limits.md lists them for users."""

MIB = 1024 * 1024

PORT = 49999

MAX_BODY_BYTES = 4 * MIB
MAX_HEAD_BYTES = 128 * 1024
REQUEST_WITHIN_S = 60

MAX_CONTEXTS = 32
MAX_CELLS_IN_LINE = 128
MAX_LINE_BYTES = 16 * MIB
MAX_TABLE_VALUES = 250_000
MAX_ERROR_CHARS = 256 * 1024

INTERRUPT_WITHIN_S = 5
# Under emulation, imports take many times as long.
START_WITHIN_S = 600


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
