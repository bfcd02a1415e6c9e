"""A simulated power cut: every process ends, and whatever was not synced is lost."""

import os
import signal
from contextlib import suppress

from space.host.supervisor import tear_down
from space.worker.storage.local_store import LocalStore
from tests.harness import host
from tests.harness.waiting import eventually


def cut_power(server, disk):
    for service in ("supervisor", "api", "worker", "gateway"):
        os.kill(server.pid(service), signal.SIGKILL)
    postgres = server.pid("postgres")
    disk.cut_power()
    with suppress(ProcessLookupError):  # It ends by itself once a write has failed.
        os.kill(postgres, signal.SIGKILL)
    tear_down(server.installation)
    eventually(lambda: not host.processes_that_mention(f"{disk.path}/"), "every process to end")
    eventually(lambda: not host.loop_devices_under(disk.path), "the loop device to go")
    disk.unmount()
    # A mount namespace that another test has just made holds a copy of the mount, and mounting again would
    # give back that dead filesystem. Removing the mount point detaches every copy.
    disk.path.rmdir()
    eventually(lambda: not host.loop_devices_under(disk.image), "the disk's own loop device to go")
    disk.path.mkdir()
    disk.mount()
    # The next boot would have another id.
    (store := LocalStore(server.installation)).open()
    for marker in store.snapshots_dir.glob(".*"):
        marker.unlink()
