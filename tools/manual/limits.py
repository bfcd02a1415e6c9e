"""The tables of limits."""

import re

from space.guest import protocol
from space.guest.fs import operations, watch
from space.guest.process import background, processes, spool
from space.model import limits, tenancy
from tools.manual import source
from tools.manual.markdown import blocks, table

_BYTES = {"GiB": 1024**3, "MiB": 1024**2, "KiB": 1024, "B": 1}
_SECONDS = {"days": 86_400, "minutes": 60, "s": 1}
_KEPT_MINUTES = processes.EXITED_KEPT_S // 60

# The agent imports nothing of the model, so these are not there.
_IN_A_GUEST = {
    "Commands that are running.": processes.MAX_RUNNING,
    f"Exited commands that stay known. One read to its end may go after {_KEPT_MINUTES} minutes.": (
        processes.MAX_EXITED
    ),
    "GiB of one command's output that are kept on disk.": spool.MAX_COMMAND_BYTES // 1024**3,
    "GiB of one command's background log.": spool.MAX_COMMAND_BYTES // 1024**3,
    "Background logs that are kept once their writers have ended.": background.MAX_ENDED,
    "GiB of all commands' output, which also takes at most half of the free disk.": (
        spool.MAX_SANDBOX_BYTES // 1024**3
    ),
    "File calls and watches at once.": operations.MAX_FILE_CALLS,
    "Entries in a listing.": protocol.MAX_LISTED_FILES,
    "Directories that a watch covers.": watch.MAX_DIRECTORIES,
}


def render() -> str:
    parts = []
    for module in (limits, tenancy):
        values = {name: value for name, value in vars(module).items() if type(value) is int and name != "MIB"}
        for section in source.sections(module, set(values)):
            rows = [(what, _quantity(name, values[name])) for name, what in section.descriptions.items()]
            parts += [f"## {section.title}", section.introduction, _table(rows)]
    return blocks(*parts, "## In a guest", _table([(what, f"{n:,}") for what, n in _IN_A_GUEST.items()]))


def _table(rows: list[tuple[str, str]]) -> str:
    return table(("What", "Limit"), [(what.removesuffix("."), limit) for what, limit in rows])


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
