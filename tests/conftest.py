import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from xdist.scheduler import LoadFileScheduling

from space.host import packages
from space.host.terminal import Terminal
from space.worker.runtimes.gvisor import release as gvisor

pytest.register_assert_rewrite("tests.harness")

from tests.harness import emulated_host  # noqa: E402
from tests.harness.server import installed  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        emulated_host.OPTION,
        action="store_true",
        help="run the chosen tests on gVisor in an emulated host with Debian's kernel and cgroup v2",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    arguments = [each for each in config.invocation_params.args if each != emulated_host.OPTION]
    if config.getoption(emulated_host.OPTION):
        emulated_host.set_up("gvisor")
        return emulated_host.run_tests(["-n0", *arguments], "gvisor")
    if config.option.markexpr == "firecracker" and emulated_host.is_needed():
        return emulated_host.run_tests(arguments, "firecracker")
    return None


def pytest_runtest_logreport(report):
    if report.failed and emulated_host.is_inside():  # The summary may be an hour away.
        print(report.longreprtext)


def pytest_xdist_auto_num_workers(config):
    """Several for a whole suite, since most tests spend much of their time waiting."""
    if config.option.file_or_dir or config.option.keyword:
        return 0
    return {"browser": 0, "firecracker": 0, "hosts": 0, "slow": 3, "exhaustive": 0, "soak": 0}.get(
        config.option.markexpr, 2
    )


# Tests that share something costly, and so one process. Any other file is a scope of its own.
SHARING = {
    "builds": r"builds/test_(copies|dockerfiles|environment|image_option|imports|mounts|recovery)\.py",
    "cluster": r"cluster/",
    "gateway": r"gateway/",
    "gvisor": r"worker/runtimes/[^[]*\[gvisor",
    "qemu": r"worker/runtimes/[^[]*\[qemu",
    "stock": r"interpreter/|builds/test_stock\.py",
}
# Of the default suite and the slow one. They start first, so that no process ends alone on one of them.
LONGEST = (
    "stock",
    "qemu",
    "e2b/test_python.py",
    "gateway",
    "cluster",
    "recovery/test_state_machine.py",
    "upgrade/test_upgrade.py",
    "storage/test_hosts.py",
    "recovery/test_steps.py",
    "storage/test_faults.py",
    "bench/test_bench.py",
    "host/test_host_crash.py",
    "api/test_files.py",
    "e2b/test_javascript.py",
    "gvisor",
    "api/test_openapi.py",
)


class LongestFirst(LoadFileScheduling):
    """xdist queues scopes by their number of tests, and gives a process its next when it has two left."""

    def _split_scope(self, nodeid):
        name = nodeid.removeprefix("tests/")
        shared = (scope for scope, pattern in SHARING.items() if re.match(pattern, name))
        return next(shared, name.partition("::")[0])

    def _assign_work_unit(self, node):
        if longest := next((scope for scope in LONGEST if scope in self.workqueue), None):
            self.workqueue.move_to_end(longest, last=False)
        super()._assign_work_unit(node)


def pytest_xdist_make_scheduler(config, log):
    return LongestFirst(config, log)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Once before the workers start, or on a fresh host each would install the same packages and users."""
    if session.config.pluginmanager.hasplugin("dsession") and os.geteuid() == 0:
        with tempfile.TemporaryDirectory() as scratch, installed(Path(scratch, "data")) as server:
            server.up()


@pytest.fixture(scope="session")
def data_dirs(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.fail("these tests run real sandboxes, which needs root", pytrace=False)
    return lambda: tmp_path_factory.mktemp("space") / "data"


@pytest.fixture(scope="session")
def shared_server(data_dirs):
    with installed(data_dirs(), guest_silence_s=os.environ.get("SPACE_GUEST_SILENCE_S", 10)) as server:
        server.up()
        yield server


@pytest.fixture
def server(shared_server):
    """One server for all tests that leave it as it is. What a test creates there is deleted after it."""
    before = {info.id for info in shared_server.client.list()}
    yield shared_server
    for info in shared_server.client.list():
        if info.id not in before:
            shared_server.http.delete(f"/v1/sandboxes/{info.id}", headers={"Prefer": "wait=300"})
    for snapshot in shared_server.client.snapshots():
        if snapshot.name:
            shared_server.client.delete_snapshot(snapshot)
    shared_server.assert_holds_only_what_is_wanted()


@pytest.fixture
def own_server(data_dirs):
    """An installation that has not even been set up, with the one runtime that is quick everywhere."""
    with installed(data_dirs(), runtimes="gvisor") as server:
        yield server


@pytest.fixture(scope="session")
def builder(data_dirs):
    """It builds stock templates, which install real packages from the host's own mirrors."""
    with installed(data_dirs(), runtimes="gvisor") as server:
        del server.env["SPACE_PACKAGE_MIRRORS"]
        server.up()
        yield server


@pytest.fixture
def gvisor_copy(own_server, tmp_path):
    """The programs that set-up would choose, in a directory that the test may change."""
    workshop = own_server.workshop()
    packages.install(packages.missing(workshop.settings), Terminal(assume_yes=True))
    return shutil.copytree(gvisor.sources(workshop)[0](), tmp_path / "gvisor")


@pytest.fixture(scope="module")
def sandbox(shared_server):
    with shared_server.client.create() as created:
        yield created
