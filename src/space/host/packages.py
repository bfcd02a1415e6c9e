"""The host's own packages."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from space.host import postgres
from space.host.terminal import Terminal
from space.images.debian import KEYRING
from space.installation import is_rootless
from space.linux import commands
from space.model.errors import HostError
from space.settings import Settings

_PROGRAMS = {
    "bwrap": "bubblewrap",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "nft": "nftables",
    "setpriv": "util-linux",
    "zstd": "zstd",
}
_WITH_ROOT = {
    "chattr": "e2fsprogs",
    "mkfs.btrfs": "btrfs-progs",
    "mkfs.erofs": "erofs-utils",
    "mkfs.ext4": "e2fsprogs",
    "useradd": "passwd",
}
_WITHOUT_ROOT = {"fakeroot": "fakeroot"}
_NO_CLUSTER_FILE = Path("/etc/postgresql-common/createcluster.d/space.conf")
_TIMEOUT_S = 3600


def missing(settings: Settings) -> list[str]:
    programs = _PROGRAMS | (_WITHOUT_ROOT if is_rootless() else _WITH_ROOT)
    wanted = {package for program, package in programs.items() if not commands.find(program)}
    if not KEYRING.exists():
        wanted.add("debian-archive-keyring")
    if settings.has_own_database and not postgres.installed_versions():
        wanted.add("postgresql")
    return sorted(wanted)


def request_for(packages: list[str]) -> str:
    """Returns what a user without root must ask for."""
    command = f"sudo apt-get install --no-install-recommends {' '.join(packages)}"
    return f"this host lacks packages; ask its administrator to run: {command}"


def install(packages: list[str], terminal: Terminal) -> None:
    if not packages:
        return
    listed = " ".join(packages)
    if not commands.find("apt-get"):
        raise HostError(
            f"this host lacks {listed}", hint="Set-up installs packages only on Debian and Ubuntu."
        )
    if is_rootless():
        raise HostError(request_for(packages))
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
