"""Node.js, from the host or from conda-forge, and the tests in it that drive E2B's JavaScript SDKs."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import conda
from tests.harness.cache import host_cache

SUITE = Path(__file__).parents[1] / "e2b" / "javascript"
_MANIFESTS = ("package.json", "package-lock.json")
_TIMEOUT_S = 300


def _suits_the_sdk(node):
    printed = subprocess.run([node, "--version"], capture_output=True, text=True, check=True).stdout
    version = tuple(int(number) for number in re.findall(r"\d+", printed)[:3])
    return version >= (20, 18, 1) and version[0] != 21


def path_with_node():
    """A PATH that has node and npm."""
    if (node := shutil.which("node")) and shutil.which("npm") and _suits_the_sdk(node):
        return os.environ["PATH"]
    prefix = conda.installed(host_cache(), "node")
    return f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"


def modules_of(project, cache_name):
    """Installs the lock file in the folder `project`, and returns the cached `node_modules`."""
    search_path = path_with_node()

    def install(target):
        target.mkdir()
        for name in _MANIFESTS:
            shutil.copy(project / name, target)
        argv = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(argv, cwd=target, env=os.environ | {"PATH": search_path}, check=True)

    # npm leaves out the optional packages that its Node.js is too old for.
    node = subprocess.check_output(["node", "--version"], env={"PATH": search_path}, text=True)
    inputs = [node, *((project / name).read_text() for name in _MANIFESTS)]
    return (
        host_cache().get(f"download-{cache_name}", inputs, f"Installing {cache_name}", install)
        / "node_modules"
    )


def run_tests(name, e2b_env):
    """Runs `name`.test.mjs, and fails with its report unless it has tests and all of them pass."""
    search_path = path_with_node()
    with tempfile.TemporaryDirectory() as scratch:
        # Node looks for a module's packages only in the directories above it.
        for source in SUITE.glob("*.mjs"):
            shutil.copy(source, scratch)
        Path(scratch, "node_modules").symlink_to(modules_of(SUITE, "e2b-javascript"))
        # None of the host's proxies or E2B settings may send the SDK elsewhere.
        env = {key: value for key, value in e2b_env.items() if key.startswith("E2B_")}
        try:
            # Without `--test` it is one process, so a timeout leaves none behind.
            done = subprocess.run(
                ["node", "--test-reporter=spec", f"{name}.test.mjs"],
                cwd=scratch,
                env=env | {"PATH": search_path, "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired as late:
            pytest.fail(
                f"{name} did not end:\n{(late.output or b'').decode(errors='replace')}", pytrace=False
            )
    report = done.stdout.decode(errors="replace").replace(scratch, str(SUITE))
    if done.returncode or not re.search(r"pass [1-9]\d*\n. fail 0\n. cancelled 0\n", report):
        pytest.fail(report, pytrace=False)
    print(report)
