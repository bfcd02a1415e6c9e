import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite


@pytest.fixture(scope="module")
def shared_backend(space):
    return space.backend()


class TestSpace(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared_backend):
        return shared_backend

    @pytest.fixture
    def fresh_backend(self, space):
        return space.backend

    @pytest.fixture
    def attach_backend(self, space):
        return space.backend

    @pytest.fixture
    def destroy_environment(self, space):
        return lambda backend: space.destroy(backend.ref)
