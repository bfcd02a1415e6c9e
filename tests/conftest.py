import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from xdist.scheduler import LoadFileScheduling

pytest.register_assert_rewrite("tests.harness")

from tests.harness import emulated_host  # noqa: E402
from tests.harness.server import installed  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if config.option.markexpr == "firecracker" and emulated_host.is_needed():
        return emulated_host.run_tests(config.invocation_params.args)
    return None


def pytest_xdist_auto_num_workers(config):
    """Several for a whole suite, since most tests spend much of their time waiting."""
    if config.option.file_or_dir or config.option.keyword:
        return 0
    return {"browser": 0, "firecracker": 0, "slow": 3, "exhaustive": 0, "soak": 0}.get(
        config.option.markexpr, 2
    )


class ByFile(LoadFileScheduling):
    def _split_scope(self, nodeid):
        """The interpreter's files stay together, so that its template is built once."""
        return "interpreter" if nodeid.startswith("tests/interpreter/") else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return ByFile(config, log)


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
        assert "Traceback" not in server.logs()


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


@pytest.fixture(scope="module")
def sandbox(shared_server):
    with shared_server.client.create() as created:
        yield created
