import pytest

from tests.harness.crashes import crashing
from tests.harness.requests import delete_all


@pytest.fixture(scope="module")
def crashing_server(data_dirs):
    with crashing(data_dirs()) as made:
        yield made


@pytest.fixture
def crashes(crashing_server):
    yield crashing_server
    delete_all(crashing_server.server)
