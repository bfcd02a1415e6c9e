import json
import os
import shutil

import pytest
from hypothesis import settings

from space import startup
from space.host import packages
from space.host.terminal import Terminal
from space.worker.runtimes.gvisor import release as gvisor

pytest.register_assert_rewrite("tests.harness")

from tests.harness import emulated_host, postgres, unit  # noqa: E402
from tests.harness.api import running_api  # noqa: E402
from tests.harness.host_mounts import mount_roots_in  # noqa: E402
from tests.harness.host_setup import set_up_host  # noqa: E402
from tests.harness.scheduling import LongestFirst  # noqa: E402
from tests.harness.server import installed  # noqa: E402
from tests.harness.tenants import Tenant  # noqa: E402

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
    if config.option.markexpr == "unit" and os.geteuid() == 0:
        postgres.programs_dir()  # Installs it while that is still possible.
        unit.restart_without_root(arguments)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with startup.importing():
        return (yield)


def pytest_itemcollected(item):
    if "framework" in item.fixturenames:
        item.add_marker("integrations")
    if unit.is_unit_test(item):
        item.add_marker("unit")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and item.get_closest_marker("unit") and os.geteuid() != 0:
        report.sections.append(("Unit test", unit.HINT))
    return report


def pytest_runtest_logreport(report):
    if report.failed and emulated_host.is_inside():  # The summary may be an hour away.
        print(report.longreprtext)


def pytest_xdist_auto_num_workers(config):
    """Three workers keep two cores busy, since tests spend part of their time waiting."""
    serial = ("browser", "exhaustive", "firecracker", "hosts", "integrations", "soak")
    if config.option.markexpr in serial or config.option.file_or_dir or config.option.keyword:
        return 0
    return 2 if config.option.markexpr == "kubernetes" else 3


def pytest_xdist_make_scheduler(config, log):
    return LongestFirst(config, log)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Runs once before the workers start, or on a fresh host each would install the same packages."""
    if session.config.pluginmanager.hasplugin("dsession") and os.geteuid() == 0:
        set_up_host()


@pytest.fixture(scope="session")
def shared_api(tmp_path_factory):
    with running_api(tmp_path_factory.mktemp("api")) as api:
        yield api


@pytest.fixture
def api(shared_api):
    """The API server alone, for unit tests. A test that stores anything uses `organization` for that."""
    logged_before = len(shared_api.logs())
    yield shared_api
    logged = shared_api.logs()[logged_before:]
    assert "Traceback" not in logged, logged


@pytest.fixture
def organization(api):
    """A new organization on `api`, with an admin's key."""
    tenant = Tenant(api)
    with tenant.http, tenant.client:
        yield tenant


@pytest.fixture(scope="session")
def requires_root():
    """A test that uses this, even through another fixture, is not a unit test."""
    if os.geteuid() != 0:
        pytest.fail("this test needs root; `bin/test -m unit` runs those that do not", pytrace=False)


@pytest.fixture(scope="session")
def data_dirs(requires_root, tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("space") / "data"


@pytest.fixture(scope="session")
def mount_root(tmp_path_factory):
    return tmp_path_factory.mktemp("roots").resolve()


@pytest.fixture(scope="session")
def shared_server(data_dirs, mount_root):
    with installed(data_dirs(), guest_silence_s=os.environ.get("SPACE_GUEST_SILENCE_S", 10)) as server:
        server.configure(mount_roots=json.dumps(mount_roots_in(mount_root)))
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
    shared_server.assert_no_leaks()


@pytest.fixture
def own_server(data_dirs):
    """An installation that has not even been set up, with only what starts quickly everywhere."""
    with installed(data_dirs(), runtimes="gvisor", gateway_processes=1) as server:
        server.skips_initdb = True
        yield server


@pytest.fixture(scope="session")
def builder(data_dirs):
    """A server that builds stock templates, which install real packages from the host's own mirrors."""
    with installed(data_dirs(), runtimes="gvisor") as server:
        del server.env["SPACE_PACKAGE_MIRRORS"]
        server.up()
        yield server


@pytest.fixture
def gvisor_copy(own_server, tmp_path):
    """The programs that set-up would choose, in a directory that the test may change."""
    image_builder = own_server.image_builder()
    packages.install(packages.missing(image_builder.settings), Terminal(assume_yes=True))
    return shutil.copytree(gvisor.sources(image_builder)[0](), tmp_path / "gvisor")


@pytest.fixture(scope="module")
def sandbox(shared_server):
    with shared_server.client.create() as created:
        yield created
