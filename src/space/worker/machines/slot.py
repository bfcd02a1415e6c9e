"""The host's side of one machine: all that a runtime needs in order to run it confined."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from space.linux import commands
from space.linux.cgroups import Cgroup
from space.linux.netns import NetworkNamespace
from space.linux.processes import ProcessId
from space.linux.spawn import Process, spawn
from space.worker.machines import network
from space.worker.machines.console import Console


@dataclass
class Slot:
    directory: Path
    """Private to the machine, on a filesystem that can clone files."""
    uid: int
    """Private to the machine, and also its gid."""
    cgroup: Cgroup
    network: NetworkNamespace
    console: Console
    launched: asyncio.Future[ProcessId] = field(default_factory=asyncio.Future)
    child: Process | None = None
    """The runtime's process, unless it was adopted from an earlier worker."""
    guest_network: NetworkNamespace | None = None
    """Where the guest's end of the link is, if that needs a namespace of its own."""
    listeners: list[socket.socket] = field(default_factory=list)
    """The egress listeners, until the gateway takes them."""

    def expect_gateway(self) -> None:
        """Opens the listeners, so that the guest's connections wait for the gateway and get logged."""
        self.listeners = self.listeners or network.listen(self.network)

    def launch(
        self,
        argv: commands.Argv,
        *,
        max_file_bytes: int,
        pass_fds: Sequence[int] = (),
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        """Starts the runtime as root in the slot's cgroup and network. The machine ends when it does."""
        script = [
            "set -e",
            # A host that is out of memory should lose a sandbox, not its database.
            "echo 500 >/proc/self/oom_score_adj",
            f"ulimit -f {max_file_bytes // 512}",
            "ulimit -c 0",
            'exec "$@"',
        ]
        console = self.console.open()
        try:
            self.child = self.network.call(
                lambda: spawn(
                    self.cgroup,
                    ["/bin/sh", "-c", "\n".join(script), "sh", *argv],
                    output=console,
                    env={"PATH": commands.PATH},
                    cwd=self.directory,
                    pass_fds=pass_fds,
                    stdin=stdin,
                )
            )
        finally:
            os.close(console)
        self.launched.set_result(ProcessId.of(self.child.pid))

    def give(self, name: str) -> Path:
        """Makes this file of the slot's directory, if need be, and hands it to the slot's user."""
        path = self.directory / name
        path.touch()
        path.chmod(0o600)
        os.chown(path, self.uid, self.uid)
        return path

    def listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with short_path(self.directory / name) as address:
            listener.bind(address)
        listener.listen()
        return listener


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Yields a name for `path` that fits in a socket address, however deep the data directory is."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)
