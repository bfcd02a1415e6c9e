"""Signals, whose numbers on this machine may not be those in a sandbox."""

import signal
import sys

from space.model.errors import InvalidRequest

_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT "
    "CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
ON_LINUX = {name: number for number, name in enumerate(_NAMES.split(), 1)}


def guest_number(given: int) -> int:
    """A plain number is Linux's. One of `signal`'s constants goes by its name: macOS's SIGCONT is 19."""
    if sys.platform == "linux" or not isinstance(given, signal.Signals):
        return given
    if not (number := ON_LINUX.get(given.name.removeprefix("SIG"))):
        raise InvalidRequest(f"a sandbox runs Linux, which has no {given.name}", field="signal")
    return number


def to_handle(*names: str) -> list[signal.Signals]:
    """Returns those of these signals that this system has, except any that is ignored, as under nohup."""
    found = (signal.Signals[name] for name in names if name in signal.Signals.__members__)
    return [number for number in found if signal.getsignal(number) != signal.SIG_IGN]
