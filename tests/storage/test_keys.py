"""A server's keys at work: rotated under its data, and lost."""

import pytest

from space import OperationFailed
from space.control.keyring import Keyring
from space.linux import files
from tests.harness.images import busybox_layer, load
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow


def test_after_a_rotation_the_new_key_alone_opens_everything(own_server, tmp_path):
    own_server.up()
    client, keyring_file = own_server.client, own_server.installation.keyring_file
    digest = load(own_server, tmp_path, "tiny", busybox_layer(own_server, "sh", "cat"))
    client.volumes.create("data", size_mib=64)
    with client.create("tiny", volumes={"/data": "data"}) as writer:
        writer.files.write("/data/file", "volume\n")
    sandbox = client.create("tiny", env={"KEPT": "variable"}, memory_mib=256)
    sandbox.files.write("/file", "snapshot\n")
    sandbox.suspend()

    old = Keyring.read(keyring_file)
    own_server.cli("secret", "rotate-key")
    new = Keyring.read(keyring_file)
    eventually(
        lambda: f"encrypted under key {new.current}" in own_server.logs(), "the objects' re-encryption"
    )
    own_server.empty_cache()
    files.remove(own_server.installation.templates_dir / digest.removeprefix("sha256:"))

    files.write_atomically(keyring_file, old.encode())
    with pytest.raises(
        OperationFailed, match=f"key {new.current}, which is not in the server's keyring"
    ) as lost:
        sandbox.wake()
    assert (lost.value.details["reason"], sandbox.info().state) == ("key_missing", "suspended")

    files.write_atomically(keyring_file, Keyring({new.current: new.keys[new.current]}).encode())
    sandbox.wake()
    assert sandbox.run("cat /file; echo $KEPT").stdout == "snapshot\nvariable\n"
    with client.create("tiny", volumes={"/data": "data:ro"}) as reader:
        assert reader.files.read_text("/data/file") == "volume\n"
    for path in own_server.installation.objects_dir.glob("v1/*/*"):
        assert path.parent.name not in ("snapshots", "volumes", "templates")
