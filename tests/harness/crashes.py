"""Kills a service, with SIGKILL, at a chosen step of an operation."""

import json
import os
import shutil
import signal
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.harness import host
from tests.harness.server import installed
from tests.harness.waiting import eventually


class Crashes:
    def __init__(self, server):
        self.server = server
        self.most_machines = 0
        """No more than this may be alive at any step."""
        self.allows_paused_copy = False
        """A resize ends its paused machine only once the new one is on record."""
        self.errors = []
        self.crashed_at = None
        self._plan = None

    @contextmanager
    def at(self, nth, victim):
        """The worker's steps count if it is the victim, and otherwise the api's."""
        self.errors, self.crashed_at, self._plan = [], None, [nth, victim]
        try:
            yield
        finally:
            self._plan = None
        assert self.errors == []

    def serve(self, listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as stopped:
                    service, _, step = stopped.recv(256).decode().partition(" ")
                    try:
                        self._check_no_duplicates(step)
                        self._count(service, step)
                    except Exception as error:  # noqa: BLE001
                        self.errors.append(error)

    def _count(self, service, step):
        if (plan := self._plan) and (service == "worker") == (plan[1] == "worker"):
            plan[0] -= 1
            if plan[0] == 0:
                self.crashed_at = step
                os.kill(pid := self.server.pid(plan[1]), signal.SIGKILL)
                eventually(lambda: not host.is_alive(pid), "its death")
                if plan[1] == "api":  # As they would in ten seconds.
                    self.server.sql(
                        "UPDATE sandboxes SET lease_expires_at = now() WHERE lease_expires_at > now()"
                    )

    def _check_no_duplicates(self, step):
        alive, owners = [group.name for group in self.server.cgroup.children() if group.pids()], []
        for name in alive:
            with suppress(FileNotFoundError):
                record = self.server.installation.store_dir / "machines" / name / "machine.json"
                fields = json.loads(record.read_text())
                if not (self.allows_paused_copy and fields["motion"] == "paused"):
                    owners.append(fields["sandbox_id"])
        assert len(alive) <= self.most_machines, f"{len(alive)} machines at {step}"
        assert len(set(owners)) == len(owners), f"two live copies at {step}"


@contextmanager
def crashing(data_dir):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as hooks, socket.socket(socket.AF_UNIX) as listener:
        Path(hooks).chmod(0o755)
        Path(shutil.copy(Path(__file__).with_name("steps") / "sitecustomize.py", hooks)).chmod(0o644)
        with installed(data_dir, runtimes="gvisor") as server:
            server.env["PYTHONPATH"] = hooks
            server.up()
            with server.client.create(memory_mib=256) as first:
                first.suspend()  # So that the base snapshot and the template's upload are not steps.
            crashes = Crashes(server)
            listener.bind(f"\0{hooks}")
            listener.listen(64)
            (thread := threading.Thread(target=crashes.serve, args=[listener])).start()
            try:
                yield crashes
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()
                listener.close()
