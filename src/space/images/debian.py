"""Debian's packages, fetched the way the host's apt is set up to."""

import re
import shlex
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from space.images.cache import Cache
from space.linux.commands import Argv, run
from space.linux.hardware import architecture
from space.model.errors import HostError

SUITE = "trixie"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_BUILD_WITHIN_S = 3600
_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]*@")


def debian_architecture() -> str:
    return {"x86_64": "amd64", "aarch64": "arm64"}[architecture()]


class Debian:
    def __init__(self, cache: Cache, mirror: str | None, suite: str = SUITE) -> None:
        self._cache = cache
        self._mirror = mirror
        self._suite = suite
        self._updating = threading.Lock()

    def unpacked(self, what: str, packages: Sequence[str]) -> Path:
        """A tree of these packages and their dependencies. Nothing in it has been run or installed."""

        def build(tree: Path) -> None:
            self.bootstrap(
                tree, ["--variant=extract", "--format=directory", f"--include={','.join(packages)}"]
            )
            for name in ("bin", "lib", "lib64"):  # base-files would make these.
                if (tree / "usr" / name).exists() and not (tree / name).exists():
                    (tree / name).symlink_to(f"usr/{name}")

        inputs = [self._suite, architecture(), packages]
        return self._cache.get(f"packages-{packages[0]}", inputs, f"Downloading {what}", build)

    def bootstrap(self, target: Path, options: Argv) -> None:
        with tempfile.TemporaryDirectory(prefix=".scratch", dir=target.parent) as scratch:
            apt_options = Path(scratch, "apt.conf")
            apt_options.write_bytes(_host_apt_options())
            sources = self._sources()
            forget_host = (
                'rm -f "$1/etc/apt/apt.conf.d/99mmdebstrap" "$1/etc/resolv.conf" "$1/etc/hostname"; '
                r"""sed -i -E 's|://[^/@]*@|://|; s|\[signed-by=[^]]*\] ||' "$1/etc/apt/sources.list" """
            )
            argv: Argv = [
                # In namespaces of its own, so that no mount or process survives an interruption.
                *("unshare", "--mount", "--pid", "--kill-child", "--mount-proc"),
                *("mmdebstrap", "--mode=root", f"--aptopt={apt_options}", f"--keyring={KEYRING}"),
                *("--skip=check/signed-by", '--aptopt=APT::Sandbox::User "root"'),
                *options,
                *([] if "--variant=extract" in options else [f"--customize-hook={forget_host}"]),
                self._suite,
                target,
                *(["-"] if sources else []),
            ]
            try:
                # The sources go by stdin, since a mirror's address may hold a password.
                run(
                    argv,
                    stdin=sources.encode(),
                    env={"TMPDIR": scratch},
                    timeout_s=_BUILD_WITHIN_S,
                    name="mmdebstrap",
                )
            except HostError as error:
                raise HostError(
                    _CREDENTIALS.sub("", error.message),
                    hint=f"The mirror must carry Debian {self._suite}; "
                    "the debian_mirror setting names another.",
                ) from None

    def _sources(self) -> str:
        """Empty on a host with no Debian mirror of its own; mmdebstrap then uses its default."""
        if self._mirror:
            return f"deb {self._mirror} {self._suite} main\n"
        with self._updating:
            if not _host_mirror("Debian"):
                run(["sh", "-c", "apt-get update || true"], timeout_s=600, name="apt-get update")
        if not (main := _host_mirror("Debian")):
            return ""
        security = _host_mirror("Debian-Security")
        updates = f"deb {security} {self._suite}-security main\n" if security else ""
        return f"deb {main} {self._suite} main\n{updates}"


def _host_mirror(label: str) -> str | None:
    listed = run(["apt-get", "indextargets", "--format", "$(REPO_URI)", f"Label: {label}"]).decode().split()
    return listed[0] if listed else None


def _host_apt_options() -> bytes:
    """Proxies, certificates and logins; not the host's choice of indexes or languages."""
    dumped = run(["apt-config", "dump", "--no-empty", "Acquire"]).splitlines()
    kept = [line for line in dumped if not re.match(rb"Acquire::(IndexTargets|Languages|Compression)", line)]
    logins = run(
        ["apt-config", "shell", "netrc", "Dir::Etc::netrc/f", "netrcparts", "Dir::Etc::netrcparts/d"]
    )
    for name, _, path in (word.partition("=") for word in shlex.split(logins.decode())):
        kept.append(f'Dir::Etc::{name} "{path}";'.encode())
    return b"\n".join([*kept, b""])
