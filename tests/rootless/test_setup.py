"""Set-up without root, and what it says when the host lacks something."""

import os
import tarfile

import pytest

from space.client.address import local_address
from space.host import packages, private
from space.images import base
from space.installation import Installation
from space.linux import commands, files, user_namespace
from space.model.errors import HostError, ServiceUnavailable
from space.settings import load_settings
from tests.harness.server import Server
from tests.harness.users import install_packages, new_user


@pytest.mark.parametrize(
    ("switch", "value", "cure"),
    [
        (
            "kernel/apparmor_restrict_unprivileged_userns",
            1,
            "sysctl kernel.apparmor_restrict_unprivileged_userns=0",
        ),
        ("user/max_user_namespaces", 0, "sysctl user.max_user_namespaces="),
        ("kernel/unprivileged_userns_clone", 1, "(Operation not permitted)"),
    ],
)
def test_one_line_says_how_to_allow_user_namespaces(tmp_path, switch, value, cure):
    (tmp_path / switch).parent.mkdir()
    (tmp_path / switch).write_text(f"{value}\n")
    [line] = user_namespace.refusal("Operation not permitted", tmp_path).message.splitlines()
    assert cure in line


def test_one_line_says_which_packages_to_ask_for(monkeypatch):
    absent = ("fakeroot", "nft", "mkfs.btrfs")
    monkeypatch.setattr(packages, "is_rootless", lambda: True)
    monkeypatch.setattr(packages, "KEYRING", packages.Path("/"))
    monkeypatch.setattr(commands, "find", lambda program: program not in absent)
    with pytest.raises(HostError) as refused:
        packages.install(packages.missing(load_settings(database_url="postgresql://elsewhere/")), None)
    assert refused.value.message.endswith(
        "to run: sudo apt-get install --no-install-recommends fakeroot nftables"
    )
    assert not refused.value.details


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"data_dir": f"/home/{'x' * 110}"}, "too long for sockets"),
        ({"data_dir": "/usr/local/space"}, "which the gateway can read"),
        ({"controller": ["192.0.2.1"]}, "need root"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, why):
    with pytest.raises(HostError, match=why):
        private.check(load_settings(**settings))


def test_a_client_uses_a_private_server_only_if_it_is_up_and_the_users_own(tmp_path, monkeypatch):
    installation = Installation(tmp_path, is_private=True)
    installation.runtime_dir.mkdir()
    installation.url_file.write_text("http://127.0.0.1:1")
    with pytest.raises(ServiceUnavailable, match="no server is up"):
        local_address(installation, "key")
    with files.locked(installation.url_file):
        assert local_address(installation, "key").url == "http://127.0.0.1:1"
        monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
        with pytest.raises(HostError, match="belongs to another user"):
            local_address(installation, "key")


def owners_and_modes(tar):
    with tarfile.open(tar) as archive:
        return {each.name: (each.type, each.mode, each.uid, each.gid) for each in archive}


@pytest.mark.exhaustive
@pytest.mark.usefixtures("requires_root")
def test_an_empty_cache_gives_the_same_base_as_roots(tmp_path):
    builder = Server(tmp_path).image_builder()
    install_packages(builder.settings)
    roots = owners_and_modes(base.build_base(builder.cache, builder.debian)[1])
    with new_user() as user:
        assert user.cli("run", "--", "python3", "-c", "print(6*7)").stdout == "42\n"
        assert list(user.installation.xterm_dir.iterdir())
        own = owners_and_modes(next(user.installation.templates_dir.glob("*/rootfs.tar")))
    # Root's may be of older packages.
    shared = roots.keys() & own.keys()
    assert len(shared) > len(roots) * 0.9
    assert {name: (own[name], roots[name]) for name in shared if own[name] != roots[name]} == {}
    assert [name for name in own if "fakeroot" in name and name not in roots] == []
