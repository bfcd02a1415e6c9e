"""Reading what a terminal shows."""

import fcntl
import os
import select
import struct
import termios

from tests.harness.waiting import WAIT_TIMEOUT_S


def until(process, text):
    """Reads an SDK process's output until it contains `text`, and returns what was read."""
    seen = b""
    for output in process:
        if text in (seen := seen + output.data):
            return seen
    raise AssertionError(f"it ended without {text}: {seen}")


class Window:
    """The command line on a terminal of its own, as a person has it."""

    def __init__(self, server, *arguments):
        self._master, self.fd = os.openpty()
        self.resize(100, 30)
        self.modes_before = termios.tcgetattr(self.fd)
        self.process = server.spawn(
            *arguments,
            stdin=self.fd,
            stdout=self.fd,
            stderr=self.fd,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, columns, rows):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([self._master], [], [], WAIT_TIMEOUT_S)[0], f"no {text!r} in {seen}"
            seen += os.read(self._master, 65_536)
        return seen

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self.fd)
