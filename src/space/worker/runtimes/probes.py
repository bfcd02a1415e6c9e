"""Checks that a runtime works by reading a guest's output. Exit codes prove nothing."""

import os
import signal
import subprocess
from contextlib import suppress

from space.images import kernel
from space.linux import commands
from space.model.errors import HostError
from space.model.text import printable


class TooSlow(HostError):
    pass


def expect_reply(argv: commands.Argv, timeout_s: float) -> None:
    """`argv` runs a guest that prints PROBE_REPLY and ends."""
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": commands.PATH},
        process_group=0,
    ) as vmm:
        try:
            with suppress(subprocess.TimeoutExpired):
                vmm.communicate(timeout=timeout_s)
            timed_out = vmm.poll() is None
        finally:
            # The whole group: a jailer that changes its user no longer dies with its parent.
            with suppress(ProcessLookupError):
                os.killpg(vmm.pid, signal.SIGKILL)
        output = vmm.communicate()[0].decode(errors="replace")
    if kernel.PROBE_REPLY in output:
        return
    if timed_out:
        raise TooSlow(f"a test guest did not boot within {timeout_s:g} s")
    raise HostError(f"a test guest did not boot: {printable(' '.join(output.strip().splitlines()[-2:]))}")
