import os
from pathlib import Path

import pytest

from space.images import base
from space.linux import commands
from tests.harness.blank_host import machine
from tests.harness.server import installed

# Tests download nothing from the runtimes' makers, and QEMU inside QEMU would take hours.
_SETTINGS = {"/etc/space/space.toml": 'runtimes = ["gvisor"]\ngvisor_url = "off"\nfirecracker_url = "off"\n'}
_PROFILE = "bwrap-userns-restrict"


@pytest.fixture(scope="session", params=["debian", "ubuntu-policy"])
def host(request, data_dirs, tmp_path_factory):
    """A blank Debian 13; then another that confines bubblewrap as Ubuntu does from 25.04.

    With SPACE_TESTS_HOSTS_DIR, each one's disk is kept there, and the next run boots it as it was left.
    """
    kept = os.environ.get("SPACE_TESTS_HOSTS_DIR")
    (directory := Path(kept or tmp_path_factory.mktemp("hosts"), request.param)).mkdir(
        parents=True, exist_ok=True
    )
    with installed(data_dirs(), runtimes="gvisor") as server:
        server.cli("setup", "--yes")  # The host's disk is made with the same tools.
        image_builder = server.image_builder()
    is_ubuntu = request.param == "ubuntu-policy"
    files = _SETTINGS | ({f"/etc/apparmor.d/{_PROFILE}": _profile(image_builder)} if is_ubuntu else {})
    try:
        with machine.booted(image_builder, directory, files) as booted:
            booted.confines_bubblewrap = is_ubuntu
            if is_ubuntu:
                _lend_template(image_builder, booted)
            yield booted
    finally:
        if not kept:
            (directory / "disk").unlink(missing_ok=True)


def _profile(image_builder):
    """AppArmor's own, which Ubuntu loads and Debian only ships."""
    tree = image_builder.debian.unpacked("AppArmor's profiles", ["apparmor-profiles"])
    return (tree / "usr/share/apparmor/extra-profiles" / _PROFILE).read_text()


def _lend_template(image_builder, host):
    """Building it is half of a host's time, and uses no jail. The first host does it with the same tools."""
    rootfs = base.build_base(image_builder.cache, image_builder.debian)[1]
    target = Path("/var/cache/space") / rootfs.relative_to(image_builder.settings.cache_dir)
    if not host.run(f"ls {target}", check=False):
        host.receive(rootfs.parent, [rootfs.name], target.parent)
        host.run("chmod 700 /var/cache/space/v1")


@pytest.fixture(scope="session")
def first_run(host):
    """The output of the README's first command, before which nothing of Space's has run on the host."""
    readme = commands.run(["grep", "--max-count=1", "^bin/space ", machine.ROOT / "README.md"]).decode()
    return host.run(readme.strip())


@pytest.fixture
def space(host, first_run):
    """The host after that command. A test may leave the server up or down: `space run` starts it."""
    yield host
    assert not host.run("grep -rl Traceback /var/lib/space/log", check=False)
