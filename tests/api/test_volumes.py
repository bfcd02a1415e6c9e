"""The records of volumes. tests/control/test_volumes.py tests their contents."""

import pytest

from space import Conflict, InvalidRequest, NotFound
from space.model.ids import IdKind
from tests.harness.api import queue_create

MOUNTED = {"/data": "data"}


def test_names_sizes_and_mounts_are_checked(organization):
    client, volumes = organization.client, organization.client.volumes
    volumes.create("data", size_mib=64)
    assert volumes.grow("data", size_mib=64).size_mib == 64
    for kind, words, attempt in (
        (Conflict, "already a volume", lambda: volumes.create("data")),
        (InvalidRequest, "name", lambda: volumes.create("../x")),
        (InvalidRequest, "size_mib", lambda: volumes.create("tiny", size_mib=1)),
        (InvalidRequest, "cannot shrink", lambda: volumes.grow("data", size_mib=32)),
        (InvalidRequest, "absolute", lambda: client.create(volumes={"data": "data"})),
        (InvalidRequest, "outside", lambda: client.create(volumes={"/a/../proc/x": "data"})),
        (InvalidRequest, "inside another", lambda: client.create(volumes={"/a": "data", "/a/b": "x"})),
        (InvalidRequest, "twice", lambda: client.create(volumes={"/a": "data", "/b": "data"})),
        (InvalidRequest, "one writer", lambda: client.create_many(2, volumes=MOUNTED)),
    ):
        with pytest.raises(kind, match=words):
            attempt()


def test_another_organization_cannot_see_release_or_mount_a_volume(api, organization):
    volume, stranger = organization.client.volumes.create("data", size_mib=64), api.client
    assert stranger.volumes.list() == []
    with pytest.raises(NotFound):
        stranger.volumes.release(volume.id)
    with pytest.raises(InvalidRequest, match="no volume"):
        stranger.create(volumes=MOUNTED)


def test_a_release_that_names_a_writer_discards_no_other_sandboxs_changes(organization):
    def release(**query):
        return http.post("/v1/volumes/data:release", params=query)

    http = organization.http
    organization.client.volumes.create("data", size_mib=64)
    mounts = [{"volume": "data", "mount": "/data"}]
    writer_id = queue_create(http, name="writer", volume_mounts=mounts).json()["sandbox_id"]
    assert release(writer_id=IdKind.SANDBOX.new()).status_code == 409
    assert release(writer_id="").status_code == release(writerId=writer_id).status_code == 400
    volume = http.get("/v1/volumes/data").json()
    assert (volume["project"], volume["writer_id"], volume["writer_name"]) == ("default", writer_id, "writer")
    for _ in range(2):
        assert release(writer_id=writer_id).json() == volume | {"writer_id": None, "writer_name": None}
