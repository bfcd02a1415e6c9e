import secrets

import pytest

from space.settings import Settings
from space.storage.objects import open_objects
from tests.harness.s3 import serving


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("s3") / "data", "ours", "theirs") as service:
        yield service


@pytest.fixture(params=["directory", "s3"])
def objects(request, tmp_path):
    if request.param == "directory":
        return open_objects(Settings(object_store=str(tmp_path / "objects"), disk_reserve_mib=0)).encrypted
    settings = request.getfixturevalue("s3").settings(f"s3://ours/{secrets.token_hex(8)}")
    return open_objects(Settings(**settings)).encrypted
