"""The tables of limits."""

import re
from types import ModuleType

from space.guest import file_limits, protocol
from space.guest.fs import helpers, watch
from space.guest.process import background, processes, spool
from space.guest.sync import copies, states
from space.model import limits, tenancy
from tools.manual import source
from tools.manual.markdown import blocks, table

_GIB = 1024**3
_BYTES = {"GiB": _GIB, "MiB": 1024**2, "KiB": 1024, "B": 1}
_SECONDS = {"days": 86_400, "minutes": 60, "s": 1}
_KEPT_MINUTES = processes.OUTPUT_KEPT_S // 60

# The guest agent does not import the model, so its limits are not in model/limits.py.
_IN_A_GUEST = [
    ("Running commands", f"{processes.MAX_RUNNING:,}"),
    ("Exited commands that are kept", f"{processes.MAX_EXITED:,}"),
    (
        f"The end of a command's output that stays once it was read, and the command ended {_KEPT_MINUTES} "
        "minutes ago",
        f"{processes.TRIMMED_BYTES // 1024} KiB",
    ),
    ("A page of a command's output", f"{protocol.MAX_PAGE_BYTES // 1024**2} MiB"),
    ("The end of a command's output in a saved history", f"{protocol.TAIL_BYTES // 1024} KiB"),
    ("One command's output on disk, or its background log", f"{spool.MAX_COMMAND_BYTES // _GIB} GiB"),
    ("All output on disk, and never over half of the free disk", f"{spool.MAX_SANDBOX_BYTES // _GIB} GiB"),
    ("Background logs that are kept after their writers have ended", f"{background.MAX_ENDED:,}"),
    ("Open persistent shells", f"{protocol.MAX_SHELLS:,}"),
    ("Ended shells that are kept, to say why they ended", f"{protocol.MAX_ENDED_SHELLS:,}"),
    ("Concurrent file calls and watches", f"{helpers.MAX_FILE_CALLS:,}"),
    ("Idle processes that are kept for later file calls", f"{helpers.MAX_IDLE_HELPERS:,}"),
    ("Entries in a page of a directory listing", f"{protocol.MAX_LISTED_FILES:,}"),
    ("Entries in a synced directory", f"{states.MAX_ENTRIES:,}"),
    ("The depth of a synced directory", f"{states.MAX_DEPTH:,}"),
    ("Paths in one request of a sync", f"{copies.MAX_COPIES:,}"),
    ("Directories in one watch", f"{watch.MAX_DIRECTORIES:,}"),
]


def render() -> str:
    parts = [*_sections(limits), *_sections(tenancy)]
    return blocks(*parts, "## In a guest", _table(_IN_A_GUEST), *_sections(file_limits))


def _sections(module: ModuleType) -> list[str]:
    parts = []
    values = {name: value for name, value in vars(module).items() if type(value) is int and name != "MIB"}
    for section in source.sections(module, set(values)):
        rows = [(what, _quantity(name, values[name])) for name, what in section.descriptions.items()]
        parts += [f"## {section.title}", section.introduction, _table(rows)]
    return parts


def _table(rows: list[tuple[str, str]]) -> str:
    return table(("Item", "Limit"), [(what.removesuffix("."), limit) for what, limit in rows])


def _quantity(name: str, value: int) -> str:
    """A constant's name ends in its unit."""
    match re.sub(".*_", "", name):
        case "BYTES":
            units = _BYTES
        case "MIB":
            units, value = _BYTES, value * limits.MIB
        case "S":
            units = _SECONDS
        case "CHARS":
            units = {"characters": 1}
        case _:
            return f"{value:,}"
    return next(f"{value // size:,} {unit}" for unit, size in units.items() if value % size == 0)
