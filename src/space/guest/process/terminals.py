"""Tells whether the program on a terminal is a shell at its prompt.

gVisor does not tell the agent a terminal's foreground process group, so this goes by the terminal's mode.
"""

import termios
from contextlib import suppress
from pathlib import Path

_SHELLS = (b"sh", b"dash", b"ash", b"bash", b"ksh", b"zsh", b"fish")
_LOCAL_MODES = 3  # Their place in what tcgetattr returns.


def edits_a_line(terminal_fd: int) -> bool:
    """True at a prompt such as bash's. A shell turns line mode on again to run a job.

    A job that takes over the terminal, such as sudo or ssh, may be working. It turns the signal keys off too.
    """
    with suppress(termios.error):
        modes: int = termios.tcgetattr(terminal_fd)[_LOCAL_MODES]
        return modes & (termios.ICANON | termios.ISIG) == termios.ISIG
    return False


def is_waiting_shell(pid: int) -> bool:
    """Whether it is a shell that was given no script, and is asleep."""
    with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
        program, *arguments = file.read(4096).rstrip(b"\0").split(b"\0")
        return (
            program.rpartition(b"/")[2].removeprefix(b"-") in _SHELLS
            and all(argument.startswith(b"-") for argument in arguments)
            and b"\nState:\tS" in Path(f"/proc/{pid}/status").read_bytes()
        )
    return False
