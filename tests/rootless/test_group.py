"""The group whose members use root's server. Only each command's own view of /etc has one named `space`."""

import grp
import os
import pwd

import pytest

from space.host import group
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


def test_members_get_a_members_key_until_one_leaves(server, user, monkeypatch, tmp_path):
    def set_members(members):
        found = None if members is None else grp.struct_group(("space", "x", GID, members))
        monkeypatch.setattr(group, "find_group", lambda name: found)
        os.utime(groups_file, ns=(0, groups_file.stat().st_mtime_ns + 10**9))
        keeper.refresh()
        return key_file.read_text().strip() if key_file.exists() else None

    (groups_file := tmp_path / "group").touch()
    monkeypatch.setattr(group, "_GROUPS_FILE", groups_file)
    keeper = group.GroupKey(load_settings(data_dir=server.installation.data_dir))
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
