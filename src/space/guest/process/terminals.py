"""Tells whether the program on a terminal only waits for someone to type.

gVisor does not tell the agent a terminal's foreground process group, so this goes by the terminal's mode.
"""

import termios
from contextlib import suppress
from pathlib import Path

_SHELLS = (b"sh", b"dash", b"ash", b"bash")
_OPTIONS_WITHOUT_A_SCRIPT = {b"-i", b"-l", b"-il", b"-li", b"--login"}
_LOCAL_MODES = 3  # Their place in what tcgetattr returns.


def reads_keys(terminal_fd: int) -> bool:
    """True at a prompt that edits its own line, and in an editor. A shell turns this off to run a command."""
    with suppress(termios.error):
        return not termios.tcgetattr(terminal_fd)[_LOCAL_MODES] & termios.ICANON
    return False


def is_interactive_shell(pid: int) -> bool:
    """For a shell such as dash, which leaves line editing to the terminal."""
    with suppress(OSError), Path(f"/proc/{pid}/cmdline").open("rb") as file:
        program, *options = file.read(4096).rstrip(b"\0").split(b"\0")
        return program.rpartition(b"/")[2] in _SHELLS and _OPTIONS_WITHOUT_A_SCRIPT.issuperset(options)
    return False
