"""The console in Chromium. The browser and the server are both in the lab, which has no route out."""

import pytest

from tests.harness.browser import chromium, install_chromium, watched_page
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.server import installed
from tests.harness.tenants import tenant_of


@pytest.fixture(scope="session")
def console_lab(tmp_path_factory, data_dirs):
    """The lab and its server, which all the browser tests share."""
    with installed(data_dirs(), runtimes="gvisor", egress_resolvers=RESOLVER) as server:
        server.cli("setup")
        install_chromium()
        with running_lab(tmp_path_factory.mktemp("lab")) as lab:
            server.configure(egress_ca_file=lab.authority)
            with lab.host.entered():
                server.up()
            yield lab, server
            assert "Traceback" not in server.logs()


# These two last for one file only, as they take over the thread's network and its event loop.
@pytest.fixture(scope="module")
def server(console_lab):
    lab, server = console_lab
    with lab.host.entered():
        yield server


@pytest.fixture(scope="module")
def browser(server):
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


@pytest.fixture
def tenant(server):
    with tenant_of(server) as made:
        yield made
