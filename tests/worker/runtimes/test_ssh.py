import pytest

from tests.harness.openssh import OpenSsh


@pytest.mark.exhaustive
def test_ssh_serves_root_and_a_user_with_a_terminal(shared_server, sandbox, tmp_path):
    client = OpenSsh(shared_server, tmp_path)
    assert client.space("ssh", sandbox.id, "id -un; cat", typed=b"typed").stdout == b"root\ntyped"
    assert client.space("ssh", f"user@{sandbox.id}", "-tt", "test -t 0 && id -un").stdout == b"user\r\n"
