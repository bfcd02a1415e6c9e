"""The host's own packages."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from space.host import postgres
from space.host.terminal import Terminal
from space.images.debian import KEYRING
from space.linux import commands
from space.model.errors import HostError
from space.settings import Settings

_PROGRAMS = {
    "bwrap": "bubblewrap",
    "chattr": "e2fsprogs",
    "ip": "iproute2",
    "mkfs.btrfs": "btrfs-progs",
    "mkfs.erofs": "erofs-utils",
    "mkfs.ext4": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "nft": "nftables",
    "setpriv": "util-linux",
    "useradd": "passwd",
    "zstd": "zstd",
}
_NO_CLUSTER_FILE = Path("/etc/postgresql-common/createcluster.d/space.conf")
_TIMEOUT_S = 3600


def missing(settings: Settings) -> list[str]:
    wanted = {package for program, package in _PROGRAMS.items() if not commands.find(program)}
    if not KEYRING.exists():
        wanted.add("debian-archive-keyring")
    if settings.has_own_database and not postgres.installed_versions():
        wanted.add("postgresql")
    return sorted(wanted)


def install(packages: list[str], terminal: Terminal) -> None:
    if not packages:
        return
    listed = " ".join(packages)
    if not commands.find("apt-get"):
        raise HostError(
            f"this host lacks {listed}", hint="Set-up installs packages only on Debian and Ubuntu."
        )
    terminal.say(f"Space will install these packages: {listed}")
    if not terminal.confirm("Go ahead?"):
        raise HostError("nothing was installed", hint=f"Space needs: apt-get install {listed}")
    env = {"DEBIAN_FRONTEND": "noninteractive"}
    apt = ["apt-get", "--yes", "--option=DPkg::Lock::Timeout=600"]
    with terminal.step("Installing packages"), _no_default_cluster():
        # An interrupted install must be finished first. A broken third-party source need not stop us.
        for preparation in (["dpkg", "--configure", "--pending"], [*apt, "update"]):
            with suppress(HostError):
                commands.run(preparation, env=env, timeout_s=_TIMEOUT_S)
        commands.run([*apt, "install", "--no-install-recommends", *packages], env=env, timeout_s=_TIMEOUT_S)


@contextmanager
def _no_default_cluster() -> Iterator[None]:
    """Installing PostgreSQL would otherwise start a server that nobody asked for."""
    _NO_CLUSTER_FILE.parent.mkdir(parents=True, exist_ok=True)
    _NO_CLUSTER_FILE.write_text("create_main_cluster = false\n")
    try:
        yield
    finally:
        _NO_CLUSTER_FILE.unlink()
