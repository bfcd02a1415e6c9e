"""The unit tests: every test that uses no fixture that needs root, and belongs to no other suite."""

import os
import sys

from space.linux.jail import NOBODY

_OTHER_SUITES = {
    "browser",
    "exhaustive",
    "firecracker",
    "hosts",
    "integrations",
    "kubernetes",
    "slow",
    "soak",
}

HINT = (
    "This test ran without root, because it does not use the fixture `requires_root`. If it needs root, "
    'add @pytest.mark.usefixtures("requires_root") to it, or make one of its fixtures depend on that one.'
)


def is_unit_test(item):
    markers = {marker.name for marker in item.iter_markers()}
    return "requires_root" not in item.fixturenames and markers.isdisjoint(_OTHER_SUITES)


def restart_without_root(arguments):
    """Replaces this process with a pytest that has no privileges, so that a test that needs some fails.

    It runs in a user namespace and not as another user, who might be unable to read the checkout.
    """
    unshare = ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
    os.execvp("unshare", [*unshare, sys.executable, "-m", "pytest", *arguments])
