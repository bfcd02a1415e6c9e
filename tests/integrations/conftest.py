import pytest

from tests.harness.frameworks import Framework, refusing_proxy
from tools.integrations import INTEGRATIONS

collect_ignore_glob = ["*/inside"]  # These import a framework, so they run in its environment.


@pytest.fixture
def framework(request, server, tmp_path_factory):
    """The framework that the test's folder is named for, pointed at `server`."""
    with refusing_proxy() as (proxy_url, requests):
        integration = INTEGRATIONS[request.path.parent.name]
        yield Framework(integration, server, tmp_path_factory.mktemp("home"), proxy_url)
    assert requests == [], "the framework tried to reach another host"
