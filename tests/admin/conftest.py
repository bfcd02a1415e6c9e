import pytest

from tests.harness.tenants import tenant_of


@pytest.fixture
def tenant(server):
    with tenant_of(server) as made:
        yield made
