import pytest
from deepagents_code.integrations.sandbox_factory import create_sandbox, get_default_working_dir
from deepagents_code.integrations.sandbox_provider import SandboxNotFoundError

from space import Client, Forbidden, Sandbox


@pytest.fixture(autouse=True)
def leaves_no_sandbox():
    before = {info.id for info in Client().list()}
    yield
    assert {info.id for info in Client().list()} == before


def test_it_is_found_by_name_and_has_no_network():
    with create_sandbox("space") as backend:
        assert backend.execute("pwd").output == f"{get_default_working_dir('space')}\n"
        assert backend.sandbox.network_policy() is None


def test_it_starts_from_a_template_or_a_checkpoint():
    with create_sandbox("space", snapshot_name="base", params={"allow": ["example.com"]}) as first:
        assert "example.com" in str(first.sandbox.network_policy())
        first.write("/workspace/note", "kept")
        with create_sandbox("space", snapshot_name=first.sandbox.checkpoint(temporary=True).id) as second:
            assert second.execute("cat note").output == "kept"


def test_it_attaches_by_name_and_leaves_that_sandbox():
    with Sandbox.create(name="work") as sandbox:
        with create_sandbox("space", sandbox_id="work") as backend:
            assert backend.id == sandbox.id
        assert sandbox.info().state == "running"
    with pytest.raises(SandboxNotFoundError, match="work"), create_sandbox("space", sandbox_id="work"):
        pass


def test_a_working_directory_that_cannot_be_made_is_named():
    with pytest.raises(Forbidden, match="/workspace"), create_sandbox("space", params={"user": "user"}):
        pass
