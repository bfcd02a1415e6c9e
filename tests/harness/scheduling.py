"""Decides which pytest-xdist worker runs which tests, and in what order."""

import re

from xdist.scheduler import LoadFileScheduling

# Tests that share a costly fixture, and so one worker. Any other file is a group of its own.
GROUPS = {
    "builds": r"builds/test_(copies|dockerfiles|environment|image_option|imports|mounts|recovery)\.py",
    "cluster": r"cluster/",
    "console": r"console/",
    "gateway": r"gateway/",
    "gvisor": r"worker/runtimes/[^[]*\[gvisor",
    "qemu": r"worker/runtimes/[^[]*\[qemu",
}
# These start first, so that no worker is left running one of them alone at the end.
LONGEST = (
    "qemu",
    "gateway",
    "cluster",
    "builds",
    "console",
    "gvisor",
    "e2b/test_python.py",
    "api/test_files.py",
    "typescript/test_sdk.py",
    "recovery/test_state_machine.py",
    "worker/test_environments.py",
    "upgrade/test_upgrade.py",
    "recovery/test_steps.py",
    "host/test_installation.py",
    "api/test_openapi.py",
    "storage/test_hosts.py",
    "e2b/test_javascript.py",
    "host/test_host_crash.py",
    "control/test_volumes.py",
    "storage/test_faults.py",
    "test_packaging.py",
    "control/test_idle.py",
    "host/test_systemd.py",
    "storage/test_keys.py",
    "worker/test_disk_guard.py",
    "storage/test_chunks.py",
    "control/test_certificates.py",
)


class LongestFirst(LoadFileScheduling):
    """By itself, xdist orders groups by their number of tests, which says little about their time."""

    def _split_scope(self, nodeid):
        name = nodeid.removeprefix("tests/")
        groups = (group for group, pattern in GROUPS.items() if re.match(pattern, name))
        return next(groups, name.partition("::")[0])

    def _assign_work_unit(self, node):
        if longest := next((group for group in LONGEST if group in self.workqueue), None):
            self.workqueue.move_to_end(longest, last=False)
        super()._assign_work_unit(node)
