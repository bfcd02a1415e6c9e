import pytest
from deepagents.backends.sandbox import TRUNCATION_MSG
from langchain_tests.integration_tests import SandboxIntegrationTests

from space import Sandbox
from space.guest.file_limits import MAX_RESULTS
from space.integrations.deepagents import SpaceSandbox


@pytest.fixture(scope="module")
def backend():
    with Sandbox.create() as created:
        yield SpaceSandbox(created, user="user")  # Not root, who could read the suite's unreadable file.


class TestSpace(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def sandbox(backend):
        return backend


def test_a_result_that_was_cut_says_so(backend):
    backend.write("/tmp/many", ("hit" * 30 + "\n") * (MAX_RESULTS + 1))
    found = backend.grep("hit", "/tmp/many")
    assert (len(found.matches), "stopped early" in found.error) == (MAX_RESULTS, True)
    assert backend.read("/tmp/many", limit=MAX_RESULTS).file_data["content"].endswith(TRUNCATION_MSG)
    assert backend.read("/tmp/many", limit=1).file_data["content"] == "hit" * 30


def test_matches_are_relative_unless_the_pattern_is_absolute(backend):
    backend.write("tree/src/a.py", "")
    for pattern, path, expected in (
        ("**/*.py", "tree", "src/a.py"),
        ("*.py", "/home/user/tree/src/", "a.py"),
        ("/home/user/tree/*/*.py", None, "/home/user/tree/src/a.py"),
    ):
        assert [match["path"] for match in backend.glob(pattern, path).matches] == [expected]
    assert "file_not_found" in backend.glob("*", "/no/such").error
