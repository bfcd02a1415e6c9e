"""Which directories of the host may be shared."""

import os
from pathlib import Path

import pytest

from space.model.errors import FailedPrecondition, Forbidden, HostError
from space.model.host_mounts import HostMount, MountRoot
from space.settings import load_settings
from space.worker.shares import directories


@pytest.fixture
def top(tmp_path, monkeypatch):
    monkeypatch.setenv("SPACE_CONFIG", "/dev/null")
    monkeypatch.setattr(directories, "FUSE_DEVICE", Path("/dev/null"))
    for name in ("root/project", "root-beside", "server/data/keys"):
        (tmp_path / name).mkdir(parents=True)
    return tmp_path.resolve()


def check(top, path, roots, directory_id=None, *, is_read_only=False, organization=None, **settings):
    mount = HostMount(
        str(top / path), "/src", is_read_only, None, organization or "default", not organization
    )
    settings = load_settings(data_dir=top / "server/data", mount_roots=roots, **settings)
    directories.check(settings, mount, directory_id)


def test_a_root_allows_what_is_in_it_and_nothing_beside_it(top):
    for path in ("root", "root/project"):
        check(top, path, [f"{top}/root/"])
    for path, roots in (
        ("root-beside", [f"{top}/root"]),
        ("", [f"{top}/root"]),
        ("root", []),
        ("absent", []),
    ):
        with pytest.raises(Forbidden, match="add it to the server's setting mount_roots"):
            check(top, path, roots)


def test_a_root_is_for_operators_and_the_organization_that_it_names(top):
    named = [{"path": f"{top}/root", "organization": "Acme"}]
    check(top, "root", named)
    check(top, "root", named, organization="ACME")
    for roots, organization in ((named, "other"), ([f"{top}/root"], "default")):
        with pytest.raises(Forbidden, match=f"for the organization {organization}"):
            check(top, "root", roots, organization=organization)


def test_a_read_only_root_allows_no_writer(top):
    check(top, "root", [f"{top}/root:ro"], is_read_only=True)
    with pytest.raises(Forbidden, match="only read-only"):
        check(top, "root", [f"{top}/root:ro"])


@pytest.mark.parametrize(
    ("path", "root"), [("root/link", "root"), ("root/link/data", "root"), ("root/link",) * 2]
)
def test_no_link_is_followed_even_if_it_is_the_root(top, path, root):
    (top / "root/link").symlink_to(top / "server")
    with pytest.raises(FailedPrecondition, match="link: a symbolic link"):
        check(top, path, [f"{top}/{root}"])


@pytest.mark.parametrize("path", ["", "server", "server/data", "server/data/keys"])
def test_no_root_opens_the_data_directory(top, path):
    with pytest.raises(Forbidden, match="the server's own data"):
        check(top, path, [str(top)], is_read_only=True)


def test_a_directory_with_a_mount_in_it_is_refused(top, monkeypatch):
    monkeypatch.setattr(directories, "_mount_points", lambda: [f"{top}/root/project"])
    check(top, "root/project", [str(top)])
    with pytest.raises(FailedPrecondition, match="another filesystem is mounted in it"):
        check(top, "root", [str(top)])


def test_only_the_clients_own_directory_is_shared(top):
    boot, status = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.lstat(top / "root")
    check(top, "root", [str(top)], f"{boot}:{status.st_dev}:{status.st_ino}")
    with pytest.raises(FailedPrecondition, match="another machine"):
        check(top, "root", [], f"other:{status.st_dev}:{status.st_ino}")
    with pytest.raises(FailedPrecondition, match="another directory"):
        check(top, "root/project", [str(top)], f"{boot}:{status.st_dev}:{status.st_ino}")


def test_a_cluster_shares_nothing(top):
    with pytest.raises(FailedPrecondition, match="in a cluster"):
        check(top, "root", [str(top)], controller="127.0.0.1")


def test_the_setting_reaches_the_services_as_it_was_written(top, monkeypatch):
    monkeypatch.setenv("SPACE_MOUNT_ROOTS", "/srv/a, /srv/b:ro")
    assert load_settings().mount_roots == [MountRoot("/srv/a"), MountRoot("/srv/b", None, True)]
    settings = load_settings(mount_roots=[{"path": "/srv/c", "organization": "acme", "read_only": True}])
    monkeypatch.setenv("SPACE_MOUNT_ROOTS", settings.as_environment()["SPACE_MOUNT_ROOTS"])
    assert load_settings().mount_roots == [MountRoot("/srv/c", "acme", True)]


@pytest.mark.parametrize("root", ["relative", "/srv/../etc", "", {"path": "/srv", "readonly": True}, {}])
def test_a_root_that_is_unclear_is_refused(top, root):
    with pytest.raises(HostError, match="setting mount_roots"):
        load_settings(mount_roots=[root])


def test_no_root_may_hold_the_settings_file(top, monkeypatch):
    (file := top / "root/space.toml").write_text(f'mount_roots = ["{top}/root"]')
    monkeypatch.setenv("SPACE_CONFIG", str(file))
    with pytest.raises(HostError, match="holds the settings file"):
        load_settings()
