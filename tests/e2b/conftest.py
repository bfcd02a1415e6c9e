import pytest

from tests.harness import e2b

collect_ignore = ["python"]  # These import an SDK, so they run in its environment.


@pytest.fixture(scope="session")
def e2b_env(shared_server):
    """The whole environment for a process that uses an SDK. Ask for `server` too, which cleans up."""
    return e2b.environment(shared_server)
