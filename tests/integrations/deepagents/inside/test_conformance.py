import pytest
from deepagents.backends.sandbox import BaseSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests

from space import Sandbox
from space.integrations.deepagents import SpaceSandbox


class Reference(BaseSandbox):
    """deepagents' own file tools, which are scripts that run in the sandbox."""

    def __init__(self, backend):
        self._backend = backend

    @property
    def id(self):
        return self._backend.id

    def execute(self, command, *, timeout=None):
        return self._backend.execute(command, timeout=timeout)

    def upload_files(self, files):
        return self._backend.upload_files(files)

    def download_files(self, paths):
        return self._backend.download_files(paths)


@pytest.fixture(scope="class")
def backend():
    with Sandbox.create() as created:
        yield SpaceSandbox(created, user="user")  # Not root, who could read the suite's unreadable file.


class TestSpace(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(backend):
        return backend


class TestReference(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(backend):
        return Reference(backend)
