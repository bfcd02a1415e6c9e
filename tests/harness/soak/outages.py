"""The outages that the soak test causes."""

import os
import random
import signal
from contextlib import ExitStack

from tests.harness import s3
from tests.harness.disks import filled
from tests.harness.waiting import eventually

BUCKET = "soak"
RESERVE_MIB = 2048
SERVICES = ("api", "worker", "gateway", "postgres")
KINDS = (*SERVICES, "object store", "disk")


class Store:
    """MinIO, which comes back on the same port."""

    def __init__(self, directory):
        self._directory, self._stack, self.port = directory, ExitStack(), None

    def start(self):
        self.service = self._stack.enter_context(s3.serving(self._directory, BUCKET, port=self.port))
        self.port = int(self.service.url.rpartition(":")[2])

    def kill(self):
        self._stack.close()

    def count(self, folder):
        """MinIO keeps each object as a directory with this file."""
        return len(list(self._directory.glob(f"{BUCKET}/v[12]/{folder}/*/xl.meta")))


def cause(server, store, disk, seed, longest_calm_s, stop, count):
    """Causes each kind in turn, in a random order and at random times, until `stop` is set."""
    rng = random.Random(seed)
    while True:
        for kind in rng.sample(KINDS, len(KINDS)):
            if stop.wait(rng.uniform(1, longest_calm_s)):
                return
            if kind == "object store":
                store.kill()
                stop.wait(rng.uniform(1, 8))
                store.start()
            elif kind == "disk":
                # Past the reserve. At half of it the worker would pause sandboxes.
                with filled(disk, leaving_mib=RESERVE_MIB * 7 // 8):
                    stop.wait(rng.uniform(1, 8))
            else:
                os.kill(eventually(lambda kind=kind: server.pid(kind), kind), signal.SIGKILL)
            count(f"outages: {kind}")
