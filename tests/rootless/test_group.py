"""The group whose members use root's server. Only each command's own view of /etc has one named `space`."""

import grp
import os
import pwd

import pytest

from space.host import group, keys
from space.installation import find_group
from space.settings import load_settings
from tests.harness.users import new_user

GID = grp.getgrnam("staff").gr_gid


@pytest.fixture
def user(requires_root):
    with new_user() as made:
        (made.etc / "group").write_text(f"space:x:{GID}:\n")
        (made.etc / "group").chmod(0o644)
        yield made


def point_at(user, server):
    (user.etc / "space/space.toml").write_text(f'data_dir = "{server.installation.data_dir}"\n')


def status_of(server, key, path="/v1/sandboxes"):
    with server.http_with(key) as http:
        return http.get(path).status_code


def test_a_users_own_group_is_not_the_servers():
    assert pwd.getpwnam("daemon").pw_gid == grp.getgrnam("daemon").gr_gid
    assert [find_group(name) for name in ("daemon", "off", "no-such-group")] == [None] * 3
    assert find_group("staff").gr_gid == GID


class Host:
    """A host's groups, and which of them a supervisor gives a key."""

    def __init__(self, directory, monkeypatch):
        self.data_dir, self._file, self._found = directory / "data", directory / "group", None
        self.data_dir.mkdir()
        monkeypatch.setattr(group, "_GROUPS_FILE", self._file)
        monkeypatch.setattr(group, "find_group", lambda name: self._found if name == "space" else None)
        monkeypatch.setattr(group, "_replace", lambda _, given: setattr(self, "_given", given))

    def set_group(self, source):
        self._file.write_text("aerospace:x:7:\n" + (f"space:x:{GID}:ann\n" if source == "local" else ""))
        self._found = source and grp.struct_group(("space", "x", GID, ["ann"]))

    def start_admits(self, **settings):
        group.GroupKey(loaded := load_settings(data_dir=self.data_dir, **settings)).refresh()
        assert bool(group.refusal(loaded)) == bool(self._found and not self._given and not settings)
        return bool(self._given)


def test_a_group_that_an_upgrade_finds_gets_nothing_until_it_is_named(tmp_path, monkeypatch):
    (host := Host(tmp_path, monkeypatch)).set_group("local")
    assert [host.start_admits(), host.start_admits(group="space"), host.start_admits()] == [
        False,
        True,
        False,
    ]


def test_a_group_made_after_an_upgrade_is_admitted_unless_a_directory_service_has_it(tmp_path, monkeypatch):
    host = Host(tmp_path, monkeypatch)
    for source, is_admitted in ((None, False), ("directory", False), ("local", True)):
        host.set_group(source)
        assert host.start_admits() == is_admitted
    assert not host.start_admits(group="off")


@pytest.mark.usefixtures("requires_root")
def test_only_a_new_installation_admits_the_group_at_set_up(tmp_path, monkeypatch):
    (host := Host(tmp_path, monkeypatch)).set_group("local")
    keys.ensure(installation := load_settings(data_dir=host.data_dir).installation)
    assert host.start_admits()
    installation.default_group_file.unlink()  # As the release left it.
    keys.ensure(installation)
    assert not host.start_admits()


def test_members_get_a_members_key_until_one_leaves(server, user, monkeypatch, tmp_path):
    def set_members(members):
        found = None if members is None else grp.struct_group(("space", "x", GID, members))
        monkeypatch.setattr(group, "find_group", lambda name: found)
        os.utime(groups_file, ns=(0, groups_file.stat().st_mtime_ns + 10**9))
        keeper.refresh()
        return key_file.read_text().strip() if key_file.exists() else None

    (groups_file := tmp_path / "group").touch()
    monkeypatch.setattr(group, "_GROUPS_FILE", groups_file)
    keeper = group.GroupKey(load_settings(data_dir=server.installation.data_dir, group="space"))
    key_file = server.installation.group_key_file
    point_at(user, server)
    try:
        first = set_members(["ann"])
        assert "no server is up" in user.cli("ls", check=False).stderr
        assert (
            "only root and the group"
            in user.cli("--data-dir", server.installation.data_dir, "ls", check=False).stderr
        )
        user.cli("ls", SPACE_API_KEY=server.api_key)
        user.groups = [GID]
        assert user.cli("run", "echo", "hello").stdout == "hello\n"
        assert not user.installation.data_dir.exists()
        assert [status_of(server, key, "/v1/nodes") for key in (server.api_key, first)] == [200, 403]

        assert set_members(["ann", "bob"]) == first
        second = set_members(["bob"])
        assert [status_of(server, key) for key in (first, second)] == [401, 200]
    finally:
        assert set_members(None) is None
    assert status_of(server, second) == 401


@pytest.mark.exhaustive
def test_a_member_uses_the_server_and_cannot_manage_it(own_server, user):
    user.groups = [GID]
    point_at(user, own_server)
    own_server.configure(group="staff", mount_roots=f'["{user.home}"]')
    assert "Members of the group staff" in own_server.up().stderr
    first = own_server.installation.group_key_file.read_text().strip()
    assert first in user.cli("env").stdout
    assert [each["level"] for each in user.findings()] == ["ok"]
    assert "needs root" in user.cli("down", check=False).stderr
    with own_server.http_with(first) as http:
        mount = {"host_path": str(user.home), "mount": "/src"}
        assert (
            http.post("/v1/sandboxes", json={"template": "base", "host_mounts": [mount]}).status_code == 403
        )

    own_server.down()
    own_server.configure(group="off")
    own_server.up()
    assert not own_server.installation.group_key_file.exists()
    assert status_of(own_server, first) == 401
