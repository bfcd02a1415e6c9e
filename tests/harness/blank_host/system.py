"""The operating system that a blank host starts from."""

import tempfile
from pathlib import Path

from space.images.debian import KEYRING, SUITE, debian_architecture
from space.images.ext4 import make_ext4
from space.linux.commands import run
from space.linux.files import building
from tests.harness.waiting import WAIT_TIMEOUT_S

# What Debian's cloud images have, of all that bears on Space: Python, but not its venv module.
_PACKAGES = (
    f"linux-image-cloud-{debian_architecture()}",
    "systemd-sysv",
    "systemd-resolved",
    "udev",
    "dbus",
    "libpam-systemd",
    "apparmor",
    "openssh-server",
    "sudo",
    "ca-certificates",
    "iproute2",
    "procps",
    "e2fsprogs",
    "python3",
)
_TIMERS = ("apt-daily", "apt-daily-upgrade", "fstrim", "e2scrub_all")
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_DISK_MIB = 20 * 1024


def installed(image_builder):
    """Returns its root filesystem, which all hosts share."""
    options = ["--variant=minbase", "--format=directory", "--dpkgopt=force-unsafe-io"]
    options.append(f"--include={','.join(_PACKAGES)}")
    return image_builder.cache.get(
        "blank-host",
        [SUITE, options],
        f"Installing Debian {SUITE}",
        lambda tree: image_builder.debian.bootstrap(tree, options),
    )


def make_disk(tree, disk, files):
    """`files` has the text of each file that is to differ from `tree`. A Path is a link, and None no file."""
    with tempfile.TemporaryDirectory(dir=disk.parent) as scratch:
        run(["cp", "--archive", tree, root := Path(scratch, "root")], timeout_s=WAIT_TIMEOUT_S)
        for name, text in files.items():
            (path := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if isinstance(text, Path):
                path.symlink_to(text)
            elif text is not None:
                path.write_text(text)
        with building(disk) as partial:
            make_ext4(root, partial, _DISK_MIB)


def configuration(tree, network, public_key):
    """What a cloud's image and its first boot would set."""
    trusted = {str(path): path.read_text() for path in Path("/usr/local/share/ca-certificates").glob("*.crt")}
    bundle = (tree / _CERTIFICATES.lstrip("/")).read_text() + "\n".join(trusted.values())
    index, *extra = network.mirrors.pip
    acquire = run(["apt-config", "dump", "--no-empty", "Acquire::Check-Valid-Until", "Acquire::Check-Date"])
    return {
        "/etc/hostname": "blank\n",
        "/etc/hosts": f"127.0.0.1 localhost blank\n{network.hosts_file()}",
        "/etc/resolv.conf": Path("/run/systemd/resolve/stub-resolv.conf"),
        "/etc/systemd/network/link.network": f"[Match]\nName=e*\n[Network]\n{network.GUEST}",
        "/etc/systemd/system/multi-user.target.wants/systemd-networkd.service": Path(
            "/usr/lib/systemd/system/systemd-networkd.service"
        ),
        # They would take the processor, and apt's lock, at a time of their own choosing.
        **{f"/etc/systemd/system/{name}.timer": Path("/dev/null") for name in _TIMERS},
        "/root/.ssh/authorized_keys": public_key,
        **trusted,
        _CERTIFICATES: bundle,
        "/etc/pip.conf": f"[global]\nindex-url = {index}\nextra-index-url = {' '.join(extra)}\n",
        "/etc/apt/apt.conf.d/90mirror": acquire.decode(),
        "/etc/dpkg/dpkg.cfg.d/99mmdebstrap": None,
        **_cloud_sources((tree / "etc/apt/sources.list").read_text()),
    }


def _cloud_sources(one_line):
    """As in Debian's cloud images: deb822, where each address is that of a list of mirrors."""
    lists, stanzas = {}, []
    for _, url, suite, component in map(str.split, one_line.splitlines()):
        lists[name := f"/etc/apt/mirrors/{suite}.list"] = f"{url}\n"
        stanzas.append(
            f"Types: deb\nURIs: mirror+file://{name}\nSuites: {suite}\nComponents: {component}\n"
            f"Signed-By: {KEYRING}\n"
        )
    return lists | {
        "/etc/apt/sources.list": None,
        "/etc/apt/sources.list.d/debian.sources": "\n".join(stanzas),
    }
